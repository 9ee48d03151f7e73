"""The thread that runs this rank's node of the tree, so that a hung store blocks nothing else."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch.distributed as dist

from gradlens_otel.distributed.store import connect
from gradlens_otel.distributed.tree import FAN_OUT, Key, Node
from gradlens_otel.guard import Guard
from gradlens_otel.records import Floats

_HURRIED = 0.005  # seconds between turns while a getter waits
_FAREWELL = 1.0  # for the other ranks to take what we sent, since the store may end with this process


@dataclass
class Ticket:
    total: Floats | None = None


class Exchange:
    """`name` is the same on all of `ranks`, and differs between the models and attempts of a job."""

    def __init__(self, name: str, ranks: tuple[int, ...], width: int, guard: Guard) -> None:
        self._place = (f"gradlens/{name}", ranks.index(dist.get_rank()), len(ranks), width)
        self._guard = guard
        self._interval = 0.1 if len(ranks) <= FAN_OUT else 0.2
        self._new: deque[tuple[Key, Floats]] = deque(maxlen=4096)
        self._tickets: WeakValueDictionary[Key, Ticket] = WeakValueDictionary()
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="gradlens-exchange", daemon=True)
        self._thread.start()

    def add(self, key: Key, values: Floats) -> Ticket:
        ticket = self._tickets[key] = Ticket()
        self._new.append((key, values))
        return ticket

    def hurry(self) -> None:
        self._wake.set()

    def stop(self, patience: float) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(patience)

    def _run(self) -> None:
        node = self._guard(lambda: Node(connect(), *self._place))
        if node is None:
            return
        while not self._stopping and self._guard.enabled:
            if self._new or node.busy:
                self._guard(self._turn, node)
            self._wake.wait(self._interval)
            self._wake.clear()
            time.sleep(_HURRIED)
        try:
            deadline = time.monotonic() + _FAREWELL
            while self._guard.enabled and time.monotonic() < deadline and not node.is_delivered():
                self._turn(node)
                time.sleep(4 * _HURRIED)
            node.withdraw()
        except RuntimeError:
            pass  # the store has ended with its rank, and our keys with it

    def _turn(self, node: Node) -> None:
        now = time.monotonic()
        with np.errstate(all="ignore"):
            while self._new:
                node.add(*self._new.popleft(), now)
            for key, total in node.turn(now).items():
                if (ticket := self._tickets.get(key)) is not None:
                    ticket.total = total
