"""Checksums of the weights that data-parallel replicas must have in common."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradlens_otel.collectors.finite_check import is_plain
from gradlens_otel.collectors.signals.base import CollectorContext, Events, Pending, Round, Signal
from gradlens_otel.loop.engines.base import Engine
from gradlens_otel.loop.engines.pieces import Sharding
from gradlens_otel.records import Sample
from gradlens_otel.torch_access.copier import Gathered
from gradlens_otel.torch_access.hooks.internals import has_peers
from gradlens_otel.torch_access.model.layout import Layout

EVERY = 50  # steps


class Fingerprint(NamedTuple):
    ranks: tuple[int, ...]
    layers: tuple[str, ...]  # for each checksum
    passes: int  # of backward so far, so that ranks which count steps differently are not compared
    sums: Gathered

    def write(self, sample: Sample) -> None:
        """It means nothing without the other ranks'."""


class Fingerprints(Signal):
    """Buffers and frozen parameters are left out, since each rank may keep its own statistics in them."""

    name, budgeted = "fingerprints", False

    def __init__(self, context: CollectorContext) -> None:
        self._copier = context.copier
        self._wanted = context.settings.detectors.get("replica_drift") is not False
        self._found: list[Pending] = []
        self._next = 0

    def start(self, round: Round, events: Events) -> None:
        if self._wanted and has_peers() and round.steps >= self._next:
            self._steps, events.engine = round.steps, self._take

    def finish(self, layout: Layout) -> Sequence[Pending]:
        found, self._found = self._found, []
        return found

    def _take(self, layout: Layout, engine: Engine, sharding: Sharding, passes: int) -> None:
        if self._steps < self._next:
            return
        self._next = (self._steps // EVERY + 1) * EVERY
        replicas, names = engine.replicas(), layout.names
        self.due = math.inf if replicas is None or len(replicas.ranks) < 2 else self._next
        if replicas is not None and self.due < math.inf:
            trained = ((i, one) for i, one in replicas.tensors.items() if layout.parameters[i].requires_grad)
            tensors = {i: one for i, one in trained if is_plain(one) and not one.is_complex()}
            layers = tuple(names.layers[names.owners[position]] for position in tensors)
            sums = self._copier.gather(list(map(_checksum, tensors.values())))
            self._found = [Fingerprint(replicas.ranks, layers, passes, sums)] if tensors else []


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of the bits as integers, which is exact in any order. It wraps around, and so needs no copy."""
    kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.detach().view(kind).sum(dtype=kind)
