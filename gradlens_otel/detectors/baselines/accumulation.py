"""The mark of a forgotten `zero_grad()`: each gradient is the one before, plus a little."""

import math

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.records import Sample

_HINT_STEPS = 5
_STEPS = 20
GROWTH = 4.0
_STEPS_PER_RISE = 4


class Accumulation:
    """Full-batch descent also keeps its direction, but its loss falls at every step while it does."""

    def __init__(self) -> None:
        self.onset = 0
        self.before = 0.0  # the gradient norm before the streak
        self._length = 0
        self._rises = 0
        self._loss = math.inf

    def observe(self, sample: Sample, past: Baselines) -> bool:
        norm, loss = past.gradient, past.loss
        if norm is None or not past.aligned:
            self._length = 0
            return False
        if not self._length:
            norms = past.gradients
            first = norms.values[0] if norms.values else norm
            usual = max(norms.median, past.gradient_early) if norms.version else first
            self.onset, self.before, self._rises, self._loss = sample.step, usual, 0, math.inf
        self._length += 1
        if loss is not None:
            self._rises += loss > self._loss
            self._loss = loss
        unsteady = self._rises >= max(_STEPS // 2, self._length // _STEPS_PER_RISE)
        return self._length >= _STEPS and unsteady and norm > GROWTH * self.before > 0 and not past.falling


def piling_up(past: Baselines, onset: int) -> bool:
    """Gradients have kept their direction since the trouble began. A real explosion begins with a turn."""
    return past.aligned >= _HINT_STEPS and past.aligned_since <= onset
