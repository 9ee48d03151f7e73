"""Whether a run that blew up is as good as it was. Getting used to trouble is not recovery."""

import math
from collections import deque
from statistics import median

from gradlens_otel.detectors.baselines.loss_history import Bucket, LossHistory
from gradlens_otel.detectors.baselines.past import Baselines

LOSSES = 30
# The margin is the largest of these. It can be narrow, since a loss that is back soon dips below it by chance.
# They are shares of the way from the median loss to its 90th percentile, of that median, and of the fall so far.
_OF_NOISE, _OF_LOSS, _OF_FALL = 0.25, 0.02, 1e-4
_OF_FIRST_LOSS = 0.1  # the margin without a baseline
_LEAST_BUCKETS = 3


class Recovery:
    """Holds the latest losses against those from just before the onset."""

    def __init__(self, past: Baselines, history: LossHistory, onset: int) -> None:
        self._losses: deque[float] = deque(maxlen=LOSSES)
        self._limit: float | None = None
        losses, before = past.losses, _before(history, onset)
        if not past.task.minimises:
            return
        if losses.version:
            level, noise = losses.level, losses.high - losses.median
            if before:
                # The baseline lags behind a loss that was falling, and rises with trouble that creeps in.
                level = min(level, median(one.loss for one in before))
                noise = min(noise, median(one.loss_high - one.loss for one in before))
            self._limit = level + max(_OF_NOISE * noise, _OF_LOSS * abs(level), _OF_FALL * past.progress)
        elif losses.values:
            self._limit = losses.values[0] + _OF_FIRST_LOSS * abs(losses.values[0])

    def observe(self, loss: float | None) -> None:
        if loss is not None:
            self._losses.append(loss if math.isfinite(loss) else math.inf)

    @property
    def as_good(self) -> bool | None:
        """None for a run that gives no loss to tell by."""
        if self._limit is None or not self._losses:
            return None
        return bool(median(self._losses) <= self._limit)


def _before(history: LossHistory, onset: int) -> list[Bucket]:
    sound = [one for one in history.buckets if one.last < onset and math.isfinite(one.loss)]
    older, newest = sound[:-_LEAST_BUCKETS], sound[-_LEAST_BUCKETS:]
    return [one for one in older if one.first > sound[-1].last - LOSSES] + newest
