"""Decides whether an optimizer's gradient is one to leave out."""

import math
from collections import deque
from statistics import median

from gradlens_otel.detectors.finding import times
from gradlens_otel.records import Action

FACTOR, LOOSE_FACTOR = 10.0, 30.0
STREAK = 10  # skips in a row, after which the data is taken to have changed
_LEAST, _WINDOW = 10, 100  # accepted norms
_OVER_THE_HIGHEST = 3.0


class Outliers:
    """Skipped steps stay out of what is usual."""

    def __init__(self) -> None:
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self._highest = 0.0  # that was ever usual
        self._streak = 0

    def judge(self, norm: float, loose: bool) -> Action | None:
        """`loose` is for a run whose gradients may rightly leap, as a policy's do with a new reward."""
        # Applying it can only ruin the run, so a streak pages and the skipping goes on.
        if not math.isfinite(norm):
            self._streak += 1
            told = "an update was skipped: its gradient was not finite."
            return Action("skip", told, self._streak <= STREAK)
        if len(self._norms) >= _LEAST:
            usual, top = median(self._norms), max(self._norms)
            self._highest = max(self._highest, usual)
            # A run that has fitted its data has bursts, up to the size at which it once trained.
            limit = max(FACTOR * usual, _OVER_THE_HIGHEST * max(top, self._highest))
            if norm > (max(limit, LOOSE_FACTOR * max(1.0, top, self._highest)) if loose else limit) > 0:
                self._streak += 1
                if self._streak <= STREAK:
                    size = times(norm, usual)
                    return Action("skip", f"an update was skipped: its gradient was {size} the usual size.")
                self._norms.clear()
        self._streak = 0
        self._norms.append(norm)
        return None
