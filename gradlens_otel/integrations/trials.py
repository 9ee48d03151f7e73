"""The runs of a process that trains one model after another."""

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.optim import Optimizer

_FREE_SECONDS, _SHARE = 10.0, 0.02  # of the process's time that may go to changing from run to run
SHORT = 20  # steps; models that take turns sooner than this are trained together


class Trial(NamedTuple):
    name: str
    steps: int


class Trials:
    def __init__(self) -> None:
        self.ended: weakref.WeakKeyDictionary[Optimizer, Trial] = weakref.WeakKeyDictionary()
        self.met: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # in any run so far, trained or not
        self._first: str | None = None
        self._count = 1
        self._since, self._spent = time.monotonic(), 0.0

    def name_after(self, last: str) -> str:
        self._first, self._count = self._first or last[:100], self._count + 1
        return f"{self._first}-trial-{self._count}"

    @property
    def affordable(self) -> bool:
        """Federated learning and meta-learning make a model and an optimizer every few steps."""
        return self._spent < _FREE_SECONDS + _SHARE * (time.monotonic() - self._since)

    @contextmanager
    def charged(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._spent += time.monotonic() - start
