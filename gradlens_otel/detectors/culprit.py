"""Which layer an explosion began in."""

import numpy as np

from gradlens_otel.records import Floats, Layers

_NEGLIGIBLE = 1e-6  # of the largest layer's norm: rounding error, whose ratios mean nothing


def culprit(now: Layers, usual: Floats, *, loss_jumped: bool) -> tuple[str, float] | None:
    """The layer, and how many times its usual size its gradient is. `usual` is in the order of `now`."""
    known = np.flatnonzero((usual > 0) & (now.values > _NEGLIGIBLE * now.values.max(initial=0)))
    if not len(known):
        return None
    ratios = now.values[known] / usual[known]
    hot = ratios >= np.sqrt(ratios.max())
    ordered = np.sort(ratios)
    if loss_jumped and len(known) > 2 and ordered[1] > 5 * max(ordered[0], 1):
        # Weights that grew scale up what passes them in both directions: every gradient but their own.
        chosen = int(ratios.argmin())
        return now.names[known[chosen]], float(ratios.max())
    # Backward carries a large gradient to every earlier layer, so the last one that has it is the source.
    chosen = int(ratios.argmax() if hot.all() or not hot.any() else np.flatnonzero(hot)[-1])
    return now.names[known[chosen]], float(ratios[chosen])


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
