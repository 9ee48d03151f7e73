"""Whether a run that blew up is as good as it was. Getting used to trouble is not recovery."""

import math
import statistics
from collections import deque

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.trail import Trail

_LOSSES = 30
_MARGIN = 0.02  # of the usual loss, or half as much of its fall so far, for a loss with hardly any noise


class Recovery:
    """Holds the latest losses against those from before the onset."""

    def __init__(self, past: Baselines, trail: Trail, onset: int) -> None:
        self._losses: deque[float] = deque(maxlen=_LOSSES)
        self._limit: float | None = None
        losses = past.losses
        if losses.version:
            noise = min(losses.high - losses.median, losses.top - losses.level)
            margin = max(noise, _MARGIN * past.loss_size, _MARGIN / 2 * past.progress)
            # Trouble that crept in has raised the baseline with it.
            before = [one.loss_high for one in trail.stretches if one.last < onset and one.loss < math.inf]
            self._limit = min(losses.level, max(before[-3:], default=math.inf)) + margin
        elif losses.values:
            self._limit = losses.values[0] + 0.1 * abs(losses.values[0])

    def observe(self, loss: float | None) -> None:
        if loss is not None:
            self._losses.append(loss if math.isfinite(loss) else math.inf)

    @property
    def as_good(self) -> bool | None:
        """None for a run that gives no loss to tell by."""
        if self._limit is None or not self._losses:
            return None
        return statistics.median(self._losses) <= self._limit
