"""protection: an update was skipped, or the run was rolled back. It is a record, and pages nobody."""

from dataclasses import dataclass

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Detector, Finding
from gradlens_otel.records import Sample


@dataclass
class Protection(Detector):
    waits_for = ("actions",)

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if not sample.actions:
            return None
        message = " ".join(f"At step {sample.step:,}, {one.told}" for one in sample.actions)
        return Finding("info", sample.step, message)
