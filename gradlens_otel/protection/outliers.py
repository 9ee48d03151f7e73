"""Decides whether an optimizer's gradient is one to leave out."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple

from gradlens_otel.detectors.finding import times
from gradlens_otel.records import Action, Floats

FACTOR, LOOSE_FACTOR = 10.0, 30.0
STREAK = 10  # skips in a row, after which the batches are no longer taken to be the cause
_LEAST, _WINDOW = 10, 100  # accepted norms
_OVER_THE_HIGHEST = 3.0


class Ruling(NamedTuple):
    """What decides on one update, as a mean over the ranks.

    The fields are floats or, on a device, tensors. So the host and the device decide by the same lines.
    """

    square: Any  # of the gradient's norm
    limit: Any
    usual: Any
    tired: Any  # above 0 once a streak is too long
    unknown: Any  # above 0 if some rank does not know its gradient
    planned: Any  # above 0 if some rank has begun anew
    scaled: Any  # above 0 if a scaler has the optimizer skip an overflow by itself
    rewritten: Any = 0.0  # above 0 if the program has written to the weights since the last update
    leeway: Any = 1.0  # the factor that the limit holds for a short batch

    @property
    def not_finite(self) -> Any:
        return (self.square != self.square) | (self.square == math.inf)

    @property
    def is_high(self) -> Any:
        return (self.square > self.limit * self.limit) & (self.square < math.inf)

    @property
    def skips(self) -> Any:
        """What is not finite can only ruin the run, so its skipping goes on however long the streak."""
        bad = (self.not_finite & (self.scaled == 0)) | (self.is_high & (self.tired == 0))
        return bad & (self.unknown == 0)

    def action(self) -> Action | None:
        if self.skips and self.not_finite:
            return Action("skip", "an update was skipped: its gradient was not finite.", not self.tired)
        if self.unknown or not self.is_high:
            return None
        size = f"its gradient was {times(math.sqrt(self.square), self.usual)} the usual size"
        if self.skips:
            return Action("skip", f"an update was skipped: {size}.")
        return Action("give_way", f"an update went through after {STREAK} skips, though {size}.", False)


class Skips(Sequence[Action]):
    """A step's actions, at most one of a kind. Like the step's figures, they are read only once they have landed."""

    def __init__(self, rulings: Sequence[Floats]) -> None:
        self._rulings = rulings

    @cached_property
    def _actions(self) -> list[Action]:
        found = filter(None, (Ruling(*one.tolist()).action() for one in self._rulings))
        return list({one.kind: one for one in sorted(found, key=lambda one: not one.saves)}.values())

    def __len__(self) -> int:
        return len(self._actions)

    def __getitem__(self, index: Any) -> Any:
        return self._actions[index]


class Outliers:
    """What is usual for one optimizer's gradient. Skipped updates stay out of it."""

    def __init__(self) -> None:
        self.streak = 0
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self.in_doubt = False  # the weights were written to, and no gradient of the new ones is known yet
        self._rows: deque[int] = deque(maxlen=_WINDOW)
        self._highest = 0.0  # that was ever usual

    def leeway(self, rows: int) -> float:
        """In a short batch, such as an epoch's last, each row weighs that much more in the mean."""
        if not rows:
            return 1.0
        self._rows.append(rows)
        return max(1.0, median(self._rows) / rows)

    def still_hold(self, ruling: Ruling) -> bool:
        """For rewritten weights. They do after a swap for an evaluation, and hardly for a new fold."""
        most = _OVER_THE_HIGHEST * max(self._norms, default=0.0) * ruling.leeway
        return bool(not ruling.unknown and ruling.square <= most * most)

    def bounds(self, loose: bool) -> tuple[float, float]:
        """The limit and the usual norm. `loose` is for gradients that may rightly leap, as a policy's do."""
        if len(self._norms) < _LEAST or self.in_doubt:
            return math.inf, 0.0
        usual, top = median(self._norms), max(self._norms)
        self._highest = max(self._highest, usual)
        # A run that has fitted its data has bursts, up to the size at which it once trained.
        limit = max(FACTOR * usual, _OVER_THE_HIGHEST * max(top, self._highest))
        if loose:
            limit = max(limit, LOOSE_FACTOR * max(1.0, top, self._highest))
        return limit or math.inf, usual

    def note(self, ruling: Ruling) -> None:
        if ruling.skips:
            self.streak += 1
        elif not (ruling.unknown or ruling.not_finite):
            if ruling.is_high:
                self._norms.clear()
            self.streak = 0
            self._norms.append(math.sqrt(ruling.square) / ruling.leeway)
