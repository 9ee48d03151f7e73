"""Holds steps, in order, until the other ranks' shares of their figures have come."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from gradlens_otel.bounds import digest
from gradlens_otel.collectors.step import Command, Rebaseline, Step
from gradlens_otel.distributed.exchange import Exchange, Ticket
from gradlens_otel.guard import Health
from gradlens_otel.records import Identity
from gradlens_otel.torch_access.model.layout import LayerNames
from gradlens_otel.worker.gradient import Gradient
from gradlens_otel.worker.replicas import Comparisons
from gradlens_otel.worker.sums import Sums

PATIENCE = 5.0  # seconds for which the detectors wait for the other ranks

_open: "WeakSet[Shards]" = WeakSet()


class _Held(NamedTuple):
    step: Step | Command
    gradient: Gradient | None
    ticket: Ticket | None
    manifests: Mapping[str, bytes]
    since: float


class Shards:
    def __init__(self, names: LayerNames, identity: Identity, health: Health) -> None:
        # Models of one shape, such as a policy and its critic, are told apart by the order of their watch().
        # So are all pipelines, whose ranks do not know each other's shapes.
        self._shape = hash(names.parameters)
        alike = {other._order_in_shape for other in _open if other._shape == self._shape}
        self._order_in_shape: int = _lowest_free(alike)
        self._order: int = _lowest_free({other._order for other in _open})
        _open.add(self)
        self._attempt, self._health = identity.attempt, health
        self._held: deque[_Held] = deque()
        self._exchange: Exchange | None = None
        self._members: object = None
        self._sums = Sums()
        self._summed: bool | None = None  # whether the detectors have been judging sums, or this rank's shard
        self.comparisons = Comparisons((identity.attempt, self._order_in_shape), identity.rank, health)

    def __len__(self) -> int:
        return len(self._held)

    def put(self, step: Step | Command, gradient: Gradient | None) -> None:
        ticket = None
        if isinstance(step, Step) and gradient is not None and gradient.reading.sharding.ranks:
            gradient.whole = False
            ticket = self._health.guard("ranks", background=True)(self._send, step, gradient)
        manifests = self._exchange.manifests if self._exchange else {}
        self._held.append(_Held(step, gradient, ticket, manifests, time.monotonic()))

    def take(self, give_up: bool) -> Iterator[tuple[Step | Command, Gradient | None]]:
        while self._held:
            step, gradient, ticket, manifests, since = self._held[0]
            if ticket and ticket.total is None and not give_up and time.monotonic() - since < PATIENCE:
                return
            self._held.popleft()
            if isinstance(step, Step) and gradient is not None and gradient.reading.sharding.ranks:
                guard, complete = self._health.guard("ranks"), self._sums.complete
                if (
                    ticket
                    and ticket.total
                    and guard(complete, step, gradient, ticket.terms, ticket.total, manifests)
                ):
                    if self._summed is False:  # what was usual for one shard is not usual for the sum
                        yield Rebaseline(), None
                    self._note_sum(gradient)
                elif not self._judge_alone(gradient):
                    gradient = None
            yield step, gradient

    def hurry(self) -> None:
        if self._exchange is not None:
            self._exchange.hurry()

    def stop(self, patience: float) -> None:
        _open.discard(self)
        deadline = time.monotonic() + patience
        self.comparisons.stop(0)
        if self._exchange is not None:
            self._exchange.stop(patience)
        self.comparisons.stop(max(0.0, deadline - time.monotonic()))

    def _send(self, step: Step, gradient: Gradient) -> Ticket:
        sharding, names = gradient.reading.sharding, gradient.selection.names
        if self._exchange is None or self._members != (names, sharding.ranks):
            model = self._order if sharding.stage else (self._order_in_shape, names.parameters)
            name = digest(repr((self._attempt, model, sharding.ranks)), 16)
            if self._exchange is None or self._exchange.name != name:
                if self._exchange is not None:
                    self._exchange.stop(0)
                self._exchange = Exchange(name, sharding.ranks, self._health.guard("ranks", background=True))
            self._members = (names, sharding.ranks)
        terms = self._sums.terms(step, gradient, self._exchange.manifests)
        # With both numbers in the key, ranks that log or pause differently give no sum, not a wrong one.
        return self._exchange.add((step.number, gradient.reading.number), terms)

    def _note_sum(self, gradient: Gradient) -> None:
        self._summed, guard = True, self._health.guard("ranks")
        if gradient.lacking:
            message = "some layers' gradient norms are absent, and so the whole one: partial sums too large to send."
            guard.status.unavailable("partial_gradient", message)
        else:
            guard.status.available()

    def _judge_alone(self, gradient: Gradient) -> bool:
        message = "gradient figures are absent: the model is sharded, and not every rank's monitor answers."
        self._health.guard("ranks").status.unavailable("no_answer", message)
        self._summed = bool(self._summed)
        if self._summed:
            return not np.isfinite(gradient.squares).all()
        if gradient.reading.held is not None:  # a layer that other ranks hold is not one without a gradient
            _, present, trainable = gradient.selection
            held = gradient.reading.held
            own = gradient.selection._replace(present=present & held, trainable=trainable & held)
            gradient.selection = self._sums.same(own)
        return True


def _lowest_free(taken: set[int]) -> int:
    return min(set(range(len(taken) + 1)) - taken)
