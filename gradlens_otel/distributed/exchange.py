"""The thread that runs this rank's node of the tree, so that a hung store blocks nothing else."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch.distributed as dist

from gradlens_otel.distributed.store import connect
from gradlens_otel.distributed.tree import FAN_OUT, Key, Node, Terms
from gradlens_otel.guard import Guard

_HURRIED = 0.005  # seconds between two exchanges while a getter waits
_FAREWELL = 1.0  # for the other ranks to take what we sent, since the store may end with this process
_MANIFESTS = "gradlens/manifests/"


@dataclass
class Ticket:
    terms: Terms
    total: Terms | None = None


class Exchange:
    """`name` is the same on all of `ranks`, and differs between the models and attempts of a job.

    A term that is named `MANIFEST/...` has a text that says what its numbers are. That goes through the store
    once, and is in every rank's `manifests` by the time that the term is in a total.
    """

    def __init__(self, name: str, ranks: tuple[int, ...], guard: Guard) -> None:
        self.name = name
        self.manifests: dict[str, bytes] = {}
        self._shared: set[str] = set()  # the manifests that are in the store
        self._place = (f"gradlens/{name}", ranks.index(dist.get_rank()), len(ranks))
        self._guard = guard
        self._interval = 0.1 if len(ranks) <= FAN_OUT else 0.2
        self._new: deque[Key] = deque(maxlen=4096)
        self._tickets: WeakValueDictionary[Key, Ticket] = WeakValueDictionary()
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="gradlens-exchange", daemon=True)
        self._thread.start()

    def add(self, key: Key, terms: Terms) -> Ticket:
        """The terms are sent for as long as somebody holds the ticket."""
        ticket = self._tickets[key] = Ticket(terms)
        self._new.append(key)
        return ticket

    def hurry(self) -> None:
        self._wake.set()

    def stop(self, patience: float) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(patience)

    def _run(self) -> None:
        node = self._guard(self._join)
        if node is None:
            return
        while not self._stopping and self._guard.enabled:
            if self._new or node.busy:
                self._guard(self._exchange, node)
            self._wake.wait(self._interval)
            self._wake.clear()
            time.sleep(_HURRIED)
        try:
            deadline = time.monotonic() + _FAREWELL
            while self._guard.enabled and time.monotonic() < deadline and not node.is_delivered():
                self._exchange(node)
                time.sleep(4 * _HURRIED)
            node.withdraw()
        except RuntimeError:
            pass  # the store has ended with its rank, and our keys with it

    def _join(self) -> Node | None:
        self._store: Any = connect()
        return None if self._store is None else Node(self._store, *self._place)

    def _exchange(self, node: Node) -> None:
        now = time.monotonic()
        with np.errstate(all="ignore"):
            while self._new:
                if (ticket := self._tickets.get(key := self._new.popleft())) is not None:
                    self._share_manifests(ticket.terms)
                    node.add(key, ticket.terms, now)
            for key, total in node.exchange(now).items():
                if (ticket := self._tickets.get(key)) is not None:
                    self._share_manifests(total)
                    ticket.total = total

    def _share_manifests(self, terms: Terms) -> None:
        for manifest in {name.partition("/")[0] for name in terms if "/" in name} - self._shared:
            if manifest in self.manifests:
                self._store.set(_MANIFESTS + manifest, self.manifests[manifest])
            else:
                self.manifests[manifest] = self._store.get(_MANIFESTS + manifest)
            self._shared.add(manifest)
