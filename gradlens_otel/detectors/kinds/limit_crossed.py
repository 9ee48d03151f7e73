"""limit_crossed: a metric is past a threshold that the user set."""

import math
from dataclasses import dataclass
from typing import ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Detector, Finding, Reasons
from gradlens_otel.detectors.goal import value_of
from gradlens_otel.records import Sample


@dataclass
class LimitCrossed(Detector):
    """One incident tells of all the limits that are crossed at a time."""

    recovery: int = 30  # steps within the limit, so that a noisy metric gives one incident

    def __post_init__(self) -> None:
        self._finding: Finding | None = None
        self._told: dict[str, str] = {}  # of each metric that has crossed in this incident
        self._crossed: dict[str, int] = {}  # the last step past the limit, of those that are not back

    def observe(self, sample: Sample, past: Baselines) -> Finding | None:
        for name, limit in past.purpose.limits.items():
            if (value := value_of(name, sample)) is None or math.isnan(value):
                continue
            if value > limit.above or value < limit.below:
                side = f"above {limit.above:g}" if value > limit.above else f"below {limit.below:g}"
                self._told.setdefault(name, f"{name} went {side}, to {value:.4g}, at step {sample.step:,}.")
                self._crossed[name] = sample.step
                self._finding = self._finding or Finding("warning", sample.step, "", None, value, sample.step)
                self._finding.summary = " ".join(list(self._told.values())[-3:])
                if limit.severity == "critical":
                    self._finding.severity = "critical"
            elif not 0 <= sample.step - self._crossed.get(name, sample.step) < self.recovery:
                del self._crossed[name]
        if self._finding is not None and not self._crossed:
            self._finding, self._told = None, {}
        return self._finding

    causes: ClassVar = {
        "own_limit": Cause(
            "A metric crossed a threshold of the `limits` setting.",
            "Look at that metric's curve on the monitor's page.",
        )
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        yield "own_limit", ""
