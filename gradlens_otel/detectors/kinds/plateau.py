"""loss_plateau: the loss stopped improving."""

import math
from dataclasses import dataclass

import numpy as np

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Detector, Finding, Reasons
from gradlens_otel.history.store.tables import middle
from gradlens_otel.records import Sample

_ROWS = 40
_DECAYED, _TINY_UPDATE = 0.1, 1e-6  # shares of the highest rate, and of the weights
_OF_FIRST_LOSS, _NEAR_START = 0.9, 4  # the second is times `gain`


@dataclass
class Plateau(Detector):
    """Gains come ever more slowly, so the wait grows with the run: as long again as the last gain took."""

    steps: int = 1000
    gain: float = 0.005  # share of the loss

    def __post_init__(self) -> None:
        self._version = self._best_count = self._best_step = 0
        self._best = math.inf
        self._first: float | None = None

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        losses = past.losses
        if self._first is None:
            self._first = past.loss
        if losses.version == self._version:
            return self._finding
        self._version = losses.version
        decayed = sample.learning_rate is not None and not sample.learning_rate > _DECAYED * past.peak_rate
        improved = losses.median < self._best - self.gain * past.loss_size
        if improved or past.fitted or (past.task.annealed and past.learning):
            self._best, self._best_count, self._best_step = losses.median, losses.count, sample.step
            self._finding = None
        elif (
            self._finding is None
            and (losses.count - self._best_count >= self.steps or self._never_learnt(sample, past))
            and sample.step >= 2 * self._best_step
            and not (decayed and past.learning)
        ):
            message = f"The loss has not improved on {self._best:.4g} since step {self._best_step:,}."
            self._finding = Finding("warning", self._best_step, message, None, losses.median, sample.step)
        return self._finding

    def _never_learnt(self, sample: Sample, past: Baselines) -> bool:
        """A log has a row for many steps, or for an epoch, whose mean has little noise."""
        losses = past.losses
        late_gain = self._best_count > losses.count / 2
        if sample.is_live or past.negative or losses.count < _ROWS or late_gain:
            return False
        long = sample.step - self._best_step >= self.steps or losses.deviation < self.gain * losses.median
        start = max(losses.start, _OF_FIRST_LOSS * (self._first or 0.0))
        near = abs(losses.recent_median - start) < _NEAR_START * self.gain * start
        return long and near and losses.deviation < start / 2

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        update = middle(np.array(list(evidence.last_of("update_ratio").values())))
        if update is not None and update < _TINY_UPDATE:
            yield "tiny_updates", f"A step changes the median layer by {update:.0e} of its size."
        elif evidence.zigzags:
            yield "learning_rate", "Successive gradients point in opposite directions."
