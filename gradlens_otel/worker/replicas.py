"""Compares the fingerprints of data-parallel replicas. No step waits for the answer."""

import logging
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from gradlens_otel.bounds import digest
from gradlens_otel.collectors.signals.fingerprints import Fingerprint
from gradlens_otel.collectors.step import Step
from gradlens_otel.distributed.exchange import Exchange, Ticket
from gradlens_otel.distributed.tree import KEPT_SECONDS
from gradlens_otel.guard import Health
from gradlens_otel.records import Floats, Replication, Sample
from gradlens_otel.torch_access.hooks.internals import has_peers

_PRIME = 65521  # small enough for the sums below to be exact over a million ranks' floats


class _Asked(NamedTuple):
    step: int
    fingerprint: Fingerprint
    ticket: Ticket
    since: float


class _Answer(NamedTuple):
    replication: Replication

    def write(self, sample: Sample) -> None:
        sample.replication = self.replication


class Comparisons:
    """Sums of the checksums and of their squares show whether all agree, and a third which rank alone does not."""

    def __init__(self, model: object, rank: int, health: Health) -> None:
        self._model, self._rank, self._health = model, rank, health
        self._exchange: Exchange | None = None
        self._asked: deque[_Asked] = deque(maxlen=256)

    def follow(self, step: Step) -> None:
        """Send this step's fingerprint, if it has one, and give the step an answer that has come."""
        for pending in step.sampled:
            if isinstance(pending, Fingerprint) and has_peers():  # a short job may have left its group by now
                self._health.guard("replicas", background=True)(self._ask, step, pending)
        if self._asked:
            self._health.guard("replicas", background=True)(self._answer, step)

    def stop(self, patience: float) -> None:
        if self._exchange is not None:
            self._exchange.stop(patience)

    def _ask(self, step: Step, fingerprint: Fingerprint) -> None:
        name = digest(repr((self._model, fingerprint.ranks, fingerprint.layers)), 16)
        if self._exchange is None or self._exchange.name != name:
            self.stop(0)
            self._exchange = Exchange(name, fingerprint.ranks, self._health.guard("replicas"))
        own = fingerprint.sums.values() % _PRIME
        terms = {"sum": own, "squares": own * own, "ranked": own * self._rank}
        ticket = self._exchange.add((step.number, fingerprint.passes), terms)
        self._asked.append(_Asked(step.number, fingerprint, ticket, time.monotonic()))
        self._exchange.hurry()

    def _answer(self, step: Step) -> None:
        guard = self._health.guard("replicas")
        if (answered := next((one for one in self._asked if one.ticket.total is not None), None)) is not None:
            while self._asked.popleft() is not answered:
                pass
            step.sampled = [*step.sampled, _Answer(self._judge(answered))]
            guard.status.available()
        elif time.monotonic() - self._asked[0].since > KEPT_SECONDS:
            self._asked.popleft()
            message = "replicas are not compared, since not every rank's monitor answers."
            guard.status.unavailable("no_answer", message, logging.INFO)

    def _judge(self, asked: _Asked) -> Replication:
        total, own, ranks = asked.ticket.total, asked.ticket.terms["sum"], asked.fingerprint.ranks
        assert total is not None
        differ = (total["sum"] != len(ranks) * own) | (total["squares"] != len(ranks) * own * own)
        layers = tuple(dict.fromkeys(asked.fingerprint.layers[place] for place in np.flatnonzero(differ)))
        sums = (total[name][differ] for name in ("sum", "squares", "ranked"))
        odd = odd_ranks(ranks, self._rank, own[differ], *sums)
        return Replication(asked.step, ranks, layers, odd.pop() if len(odd) == 1 and len(ranks) > 2 else None)


def odd_ranks(
    ranks: tuple[int, ...], rank: int, own: Floats, sums: Floats, squares: Floats, ranked: Floats
) -> set[int | None]:
    """For each parameter that differs, the one rank that stands apart from all others, or None."""
    others, found = len(ranks) - 1, set[int | None]()
    for mine, total, square, weighted in np.stack([own, sums, squares, ranked], 1).astype(np.int64).tolist():
        theirs = total - others * mine  # the odd one's, if this rank is with the rest
        if theirs != mine and square == others * mine * mine + theirs * theirs:
            odd, rest = divmod(weighted - mine * sum(ranks), theirs - mine)
            found.add(odd if odd in ranks and not rest else None)
        else:
            found.add(rank if others * (square - mine * mine) == (total - mine) ** 2 else None)
    return found
