"""Which layer an explosion comes from, if the evidence singles one out."""

from typing import NamedTuple

import numpy as np

from gradlens_otel.detectors.finding import times
from gradlens_otel.records import Floats, Layers, named

_NEGLIGIBLE = 1e-6  # of the largest layer's norm: rounding error, whose ratios mean nothing
_STILL = 4.0  # healthy gradients drift by less
_APART = 3.0  # layers that move for a common cause differ by less
_LEAPT = 5  # times, for weights and for the gradients that they scale


class Culprit(NamedTuple):
    layer: str | None = None
    sign: str = ""  # what was measured, as the end of a sentence


def culprit(now: Layers, usual: Floats, *, loss_jumped: bool = False) -> Culprit:
    """To have grown most is not enough: others must have kept still. `usual` is in the order of `now`."""
    known = np.flatnonzero((usual > 0) & (now.values > _NEGLIGIBLE * now.values.max(initial=0)))
    if len(known) < 2:
        only = now.names[known[0]] if len(known) else None
        return Culprit() if only is None else Culprit(only, f", all in {named(only)}")
    ratios = now.values[known] / usual[known]
    lowest, second = np.sort(ratios)[:2]
    if loss_jumped and len(known) > 2 and second > _LEAPT * max(lowest, 1):
        # Weights that grew scale up what passes them in both directions: every gradient but their own.
        layer = now.names[known[ratios.argmin()]]
        return Culprit(layer, f"; those of {named(layer)} alone lagged, as when its weights have leapt")
    # Backward carries a large gradient to every earlier layer, so the last one that has it is the source.
    last = int(np.flatnonzero(ratios >= min(np.sqrt(ratios.max()), ratios.max()))[-1])
    others, which = (ratios[last + 1 :], "later") if last + 1 < len(known) else (ratios[:-1], "the other")
    most = np.sort(others)[len(others) * 9 // 10]
    if most >= _STILL or ratios[last] <= _APART * max(most, 1):
        return Culprit()
    layer, size = now.names[known[last]], times(ratios[last], 1)
    return Culprit(layer, f"; those of {named(layer)} were {size} as large, while {which} layers kept theirs")


class WeightJumps:
    """Remembers the last layer whose weights alone grew several times between two readings."""

    def __init__(self) -> None:
        self.culprit = Culprit()
        self.step = 0
        self._before: Layers | None = None

    def observe(self, norms: Layers, step: int) -> None:
        before, self._before = self._before, norms
        if before is None or before.names != norms.names:
            return
        growth = np.where(before.values > 0, norms.values / before.values, 1)
        if np.count_nonzero(growth > 2) == 1 and growth.max() > _LEAPT:
            layer, size = norms.names[growth.argmax()], times(growth.max(), 1)
            self.culprit = Culprit(layer, f"; the weights of {named(layer)} alone grew {size}")
            self.step = step
