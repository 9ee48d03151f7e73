"""The history of the metric that says whether the run succeeds."""

import math
from collections import deque
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import numpy as np

_LONGEST = 50  # values in a mean
FEW = 10  # evaluations, which are too few to tell their noise from their trend
_KEPT = ("count", "first", "best", "best_step", "best_noise", "loss_at_best")
_LEAST_MEAN, _MEAN_PART, _REFRESHES = 5, 8, 4  # values in a mean; its part of all; refreshes within it
_FEW_FOR_NOISE, _LEAST_FOR_BENDS = 3, 6  # values
_GAIN_DEVIATIONS, _NEAR_BEST = 3, 0.2  # the second is a share of the gain


class Objective:
    """Values come on each step, or a dozen times in a run. So they are averaged over an eighth of those so far.

    All figures are multiplied by `sign`, which makes more better.
    """

    def __init__(self, name: str, sign: int, held_out: bool, losses: deque[float]) -> None:
        """`losses` are the latest of the training, which began before the first value came."""
        self._losses = losses
        self.name, self.sign, self.held_out = name, sign, held_out
        self.latest: float | None = None  # as it was logged
        self.version = 0  # counts the changes of `level`
        self.restart()

    def restart(self) -> None:
        self.count = self.best_step = 0
        self.first = self.level = self.best = -math.inf  # means
        self.best_value = -math.inf  # as it was logged at `best_step`
        self.averaged = False  # `level` is the mean of several values
        self.unusable = self.unusable_since = 0  # evaluations in a row that were not finite
        self._just_logged = False
        self.noise = self.best_noise = math.inf  # the standard error of `level`, and of `best`
        self.loss = self.loss_at_best = math.nan  # the training loss
        self._values: deque[tuple[float, int]] = deque(maxlen=_LONGEST)
        self._due = 0

    @property
    def gain(self) -> float:
        return self.best - self.first

    @property
    def lost(self) -> float:
        return self.best - self.level

    @property
    def error(self) -> float:
        """Of `lost`. A run that is over its best may have become steady, and its best was noisy all the same."""
        return max(self.noise, self.best_noise if self.best_noise < math.inf else 0.0)

    @property
    def improving(self) -> bool:
        """It has gained, and is about as good as it ever was."""
        gained = self.count > _FEW_FOR_NOISE and self.gain > _GAIN_DEVIATIONS * self.noise
        return gained and self.lost < _NEAR_BEST * self.gain

    @property
    def worsening(self) -> int:
        """How many values have followed the best one, if each was worse than the one before."""
        since = [value for value, step in self._values if step >= self.best_step]
        return len(since) - 1 if all(after < before for before, after in pairwise(since)) else 0

    def observe(self, value: float | None, step: int) -> None:
        repeated, self._just_logged = self._just_logged, value is not None
        if value is None:
            return
        self.latest = value
        if not math.isfinite(value):
            self.unusable_since = self.unusable_since if self.unusable else step
            # NaN in every row may only stand for "not evaluated".
            self.unusable = self.unusable + 1 if not repeated else self.unusable or 1
            return
        self._values.append((self.sign * value, step))
        self.count, self.unusable = self.count + 1, 0
        if self.held_out and self.sign * value > self.best_value:
            self.best_value, self.best_step = self.sign * value, step
        if self.count >= self._due:
            self._refresh()

    def state(self) -> dict[str, Any]:
        return {"name": self.name} | {name: repr(getattr(self, name)) for name in (*_KEPT, "best_value")}

    def restore(self, state: dict[str, Any]) -> None:
        for name in _KEPT:
            setattr(self, name, type(getattr(self, name))(state[name]))
        self.best_value = float(state.get("best_value", self.best))  # older runs stored only the mean

    def _refresh(self) -> None:
        size = min(_LONGEST, max(1 if self.held_out else _LEAST_MEAN, self.count // _MEAN_PART))
        if len(self._values) < size:
            return
        self._due, self.version = self.count + max(1, size // _REFRESHES), self.version + 1
        values = [value for value, _ in self._values]
        self.level, self.averaged = fmean(values[-size:]), size > 1
        # Second differences leave out the trend; their mean is twice the deviation.
        if len(values) > _FEW_FOR_NOISE:
            bends = np.abs(np.diff(values[-max(2 * size, _LEAST_FOR_BENDS) :], 2))
            self.noise = float(bends.mean()) / 2 / math.sqrt(size)
        if self._losses:
            self.loss = median(self._losses)
            while len(self._losses) > 1 and self.held_out:  # each evaluation has the steps since the last
                self._losses.popleft()
        if self.first == -math.inf:
            self.first = self.level
        if self.level > self.best:
            self.best, self.best_noise, self.loss_at_best = self.level, self.noise, self.loss
            if not self.held_out:  # one lucky episode says nothing, so the best is looked for here alone
                self.best_value, self.best_step = max(list(self._values)[-size:])
