"""oscillating_gradients: each step undoes the one before."""

from dataclasses import dataclass

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Detector, Finding, Reasons
from gradlens_otel.records import Sample


@dataclass
class Oscillating(Detector):
    """Noise gives a cosine near 0. Descent often zigzags too, so this waits until the loss stops falling."""

    opposition: float = 0.7  # the mean cosine of successive gradients is below minus this
    steps: int = 50
    waits_for = ("gradient_cosine",)

    def __post_init__(self) -> None:
        self._total = 0.0
        self._count = self._onset = 0

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        cosine = sample.gradient_cosine
        if cosine is None or not -2 < cosine < 2:
            return self._finding
        if not self._count:
            self._onset = sample.step
        self._total += cosine
        self._count += 1
        if self._count < self.steps:
            return self._finding
        mean, self._total, self._count = self._total / self._count, 0.0, 0
        if mean > -self.opposition / 2:
            self._finding = None
        elif self._finding is None and mean < -self.opposition and not (past.falling or past.fitted):
            message = (
                f"Successive gradients point in opposite directions (mean cosine {mean:.2f}) since step "
                f"{self._onset:,}; the learning rate is probably too high."
            )
            self._finding = Finding("warning", self._onset, message, None, mean, sample.step)
        return self._finding

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        yield "learning_rate", ""
