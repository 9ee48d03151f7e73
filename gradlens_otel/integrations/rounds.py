"""Where a step ends, in a loop with several optimizers that says nothing of its steps."""

from collections import deque
from collections.abc import Hashable, Iterable


class Rounds:
    """A step is a turn of each optimizer, and none has two turns in one.

    One that comes again before the others have had theirs, as a critic does, sets the pace from then on.
    """

    def __init__(self, optimizers: Iterable[Hashable]) -> None:
        self.turns: set[Hashable] = set()  # in this step
        self._complete = [frozenset(optimizers)]  # any of these makes a step
        self._latest: deque[frozenset[Hashable]] = deque(maxlen=3)

    @property
    def is_complete(self) -> bool:
        return any(map(self.turns.issuperset, self._complete))

    def end(self) -> None:
        turns, latest = frozenset(self.turns), self._latest
        if turns and not self.is_complete:
            self._complete.append(turns)
        self.turns.clear()
        latest.append(turns)
        # Two that each trained alone for a while now alternate.
        if len(latest) == 3 and latest[0] == turns and latest[1] and turns.isdisjoint(latest[1]):
            self._complete = [one for one in self._complete if one not in latest] + [turns | latest[1]]
