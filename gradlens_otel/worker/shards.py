"""Holds steps, in order, until the other ranks' shares of their gradients have come."""

import hashlib
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from gradlens_otel.collectors.model.layout import LayerNames
from gradlens_otel.collectors.step import Command, Rebaseline, Step
from gradlens_otel.distributed.exchange import Exchange, Ticket
from gradlens_otel.guard import Health
from gradlens_otel.records import Identity
from gradlens_otel.worker.gradient import Gradient

PATIENCE = 5.0  # seconds for which the detectors wait for the other ranks

_open: "WeakSet[Shards]" = WeakSet()


class _Held(NamedTuple):
    step: Step | Command
    gradient: Gradient | None
    ticket: Ticket | None
    since: float


class Shards:
    def __init__(self, names: LayerNames, identity: Identity, health: Health) -> None:
        self._attempt = identity.attempt
        # Models of one shape, such as a policy and its critic, are told apart by the order of their watch().
        self._shape = hash(names.parameters)
        twins = {other._twin for other in _open if other._shape == self._shape}
        self._twin: int = min(set(range(len(twins) + 1)) - twins)
        _open.add(self)
        self._health = health
        self._held: deque[_Held] = deque()
        self._exchange: Exchange | None = None
        self._members: object = None
        self._summed: bool | None = None  # whether the detectors have been judging sums, or this rank's shard

    def __len__(self) -> int:
        return len(self._held)

    def put(self, step: Step | Command, gradient: Gradient | None) -> None:
        ticket = None
        if isinstance(step, Step) and gradient is not None and gradient.reading.sharding.ranks:
            gradient.whole = False
            ticket = self._health.guard("ranks", background=True)(self._send, step, gradient)
        self._held.append(_Held(step, gradient, ticket, time.monotonic()))

    def take(self, give_up: bool) -> Iterator[tuple[Step | Command, Gradient | None]]:
        while self._held:
            step, gradient, ticket, since = self._held[0]
            if ticket and ticket.total is None and not give_up and time.monotonic() - since < PATIENCE:
                return
            self._held.popleft()
            if gradient is not None and gradient.reading.sharding.ranks:
                if ticket and ticket.total is not None:
                    if self._summed is False:  # what was usual for one shard is not usual for the sum
                        yield Rebaseline(), None
                    self._complete(gradient, ticket)
                elif not self._judge_alone(gradient):
                    gradient = None
            yield step, gradient

    def hurry(self) -> None:
        if self._exchange is not None:
            self._exchange.hurry()

    def stop(self, patience: float) -> None:
        _open.discard(self)
        if self._exchange is not None:
            self._exchange.stop(patience)

    def _send(self, step: Step, gradient: Gradient) -> Ticket:
        sharding, names = gradient.reading.sharding, gradient.selection.names
        assert sharding.weights is not None
        if self._exchange is None or self._members != (names, sharding.ranks):
            if self._exchange is not None:
                self._exchange.stop(0)
            name = hashlib.sha256(
                repr((self._attempt, self._twin, names.parameters, sharding.ranks)).encode()
            ).hexdigest()[:16]
            guard = self._health.guard("ranks", background=True)
            self._exchange = Exchange(name, sharding.ranks, len(names.parameters), guard)
            self._members = (names, sharding.ranks)
        # With both numbers in the key, ranks that log or pause differently give no sum, not a wrong one.
        return self._exchange.add((step.number, gradient.reading.number), gradient.squares * sharding.weights)

    def _complete(self, gradient: Gradient, ticket: Ticket) -> None:
        weights = gradient.reading.sharding.weights
        assert weights is not None
        assert ticket.total is not None
        gradient.squares, gradient.whole = np.where(weights > 0, ticket.total, gradient.squares), True
        self._summed = True
        self._health.guard("ranks").available()

    def _judge_alone(self, gradient: Gradient) -> bool:
        message = "gradient figures are absent: the model is sharded, and not every rank's monitor answers."
        self._health.guard("ranks").unavailable("no_answer", message)
        self._summed = bool(self._summed)
        return not self._summed or not np.isfinite(gradient.squares).all()
