"""The steps just before a blow-up's onset, whose weights may be harmed already."""

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.series import LAG
from gradlens_otel.records import Sample

_LOSS_RISE = 0.3
_GRADIENT_FACTOR = 10.0


class Unrest:
    """Follows the latest stretch of unusual steps, such as the few that lead up to a NaN.

    A step's loss measures the weights that the step before left, so a high one puts that step in doubt too.
    """

    def __init__(self) -> None:
        self._first = 0
        self._last: int | None = None

    def observe(self, sample: Sample, past: Baselines) -> None:
        losses, step = past.losses, sample.step
        high = past.purpose.minimises and losses.version and past.loss is not None and past.loss > losses.top
        if high and (past.loss or 0) > losses.level + _LOSS_RISE * past.loss_size:
            doubted = step - 1
        elif (past.gradient or 0) > _GRADIENT_FACTOR * past.gradients.median > 0:
            doubted = step
        else:
            return
        if self._last is None or not 0 <= step - self._last <= LAG:
            self._first = doubted
        self._last = step

    def first_doubted(self, onset: int) -> int:
        return min(self._first, onset) if self._last is not None and self._last >= onset - LAG else onset
