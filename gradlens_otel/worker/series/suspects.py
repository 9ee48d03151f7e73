"""Whether this rank's own batch set off an incident. Reduction spreads a gradient, but a loss stays put."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from gradlens_otel.catalog import BLOW_UPS
from gradlens_otel.records import Incident, Sample

_SPREADS = 8  # median deviations above the median


class Suspects:
    def __init__(self) -> None:
        self._losses: deque[tuple[int, float]] = deque(maxlen=500)

    def add(self, samples: Sequence[Sample]) -> None:
        self._losses += ((sample.step, sample.loss) for sample in samples if sample.loss is not None)

    def verdict(self, incident: Incident) -> bool | None:
        """Whether the loss at the onset was non-finite or outlying. None if that cannot be told."""
        loss = next((loss for step, loss in self._losses if step == incident.step), None)
        if loss is None or incident.kind not in BLOW_UPS:
            return None
        if incident.kind == "nonfinite" or not math.isfinite(loss):
            return not math.isfinite(loss)
        usual = [loss for step, loss in self._losses if step < incident.step and math.isfinite(loss)][-100:]
        if len(usual) < 20:
            return None
        middle = statistics.median(usual)
        return loss > middle + _SPREADS * statistics.median(abs(other - middle) for other in usual)
