"""Which layer an explosion began in."""

import numpy as np

from gradlens_otel.records import Floats, Layers

_NEGLIGIBLE = 1e-6  # of the largest layer's norm: rounding error, whose ratios mean nothing
_APART = 3.0  # layers that move for a common cause differ by less


def culprit(now: Layers, usual: Floats, *, loss_jumped: bool = False) -> str | None:
    """The layer, if the gradients single one out. `usual` is in the order of `now`."""
    known = np.flatnonzero((usual > 0) & (now.values > _NEGLIGIBLE * now.values.max(initial=0)))
    if len(known) < 2:
        return now.names[known[0]] if len(known) else None
    ratios = now.values[known] / usual[known]
    hot = ratios >= np.sqrt(ratios.max())
    ordered = np.sort(ratios)
    if loss_jumped and len(known) > 2 and ordered[1] > 5 * max(ordered[0], 1):
        # Weights that grew scale up what passes them in both directions: every gradient but their own.
        return now.names[int(known[ratios.argmin()])]
    # Backward carries a large gradient to every earlier layer, so the last one that has it is the source.
    if hot.any() and not hot[-1]:
        last = np.flatnonzero(hot)[-1]
        if np.median(ratios[hot]) > _APART * ratios[last + 1 :].max():
            return now.names[int(known[last])]
    return (
        now.names[known[ratios.argmax()]] if ordered[-1] > _APART * ordered[(len(known) - 1) // 2] else None
    )


class WeightJumps:
    """Remembers the last layer whose weights grew several times between two readings."""

    def __init__(self) -> None:
        self.layer: str | None = None
        self.step = 0
        self._before: Layers | None = None

    def observe(self, norms: Layers, step: int) -> None:
        before, self._before = self._before, norms
        if before is None or before.names != norms.names:
            return
        grown = np.flatnonzero((before.values > 0) & (norms.values > 5 * before.values))
        if len(grown) == 1:
            self.layer, self.step = norms.names[grown[0]], step
