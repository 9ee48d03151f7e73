"""FSDP2 and tensor parallelism: the squares of the ranks' shards add up to the gradient's."""

import math
from typing import Any

import numpy as np

from gradlens_otel.collectors.engines.base import WHOLE, Sharding, Unavailable
from gradlens_otel.collectors.engines.ddp import Ddp
from gradlens_otel.collectors.engines.plain import UNKNOWN
from gradlens_otel.collectors.hooks.internals import world_size
from gradlens_otel.collectors.model.layout import is_a

_PARTIAL = Unavailable(
    "partial_gradient", "some gradients are partial sums, whose norm would take a collective"
)


class DTensors(Ddp):
    def claims(self) -> bool:
        if claimed := any(hasattr(parameter, "placements") for parameter in self._layout.parameters):
            super().claims()  # DDP may reduce the rest
        return claimed

    def _work_out(self, gradients: list[Any], by_hand: bool) -> Sharding:
        placed = {i: one for i, one in enumerate(gradients) if hasattr(one, "placements")}
        if not placed:
            return super()._work_out(gradients, by_hand)
        if any(placement.is_partial() for one in placed.values() for placement in one.placements):
            return Sharding(_PARTIAL)
        if not by_hand and not self._spans_world(gradients, placed):
            return UNKNOWN
        kinds = {(one.device_mesh, one.placements): one for one in placed.values()}
        holders = {kind: _holders(one) for kind, one in kinds.items()}
        ranks = max(holders.values(), key=len)
        if len(ranks) < 2:
            return WHOLE
        if not all(some <= ranks for some in holders.values()):
            ranks = frozenset(range(world_size()))
        weights = np.zeros(len(gradients))
        for position, one in placed.items():
            shards = len(holders[one.device_mesh, one.placements])
            weights[position] = shards / len(ranks) if shards > 1 else 0  # each replica brings its share
        return Sharding(None, tuple(sorted(ranks)), weights)

    def _spans_world(self, gradients: list[Any], placed: dict[int, Any]) -> bool:
        # Tensor parallelism gives all ranks the same data, and so the same plain gradients. FSDP does not.
        fsdp = any(is_a(module, "FSDPModule") for _, module in self._layout.modules.values())
        spanned = max(math.prod(one.device_mesh.shape) for one in placed.values())
        return spanned == world_size() and not (fsdp and self._has_unreduced(gradients))


def _holders(tensor: Any) -> frozenset[int]:
    """The ranks that hold one copy of a DTensor between them, this one included."""
    mesh = tensor.device_mesh
    places = zip(mesh.get_coordinate(), tensor.placements, strict=True)
    index = tuple(place if placement.is_replicate() else slice(None) for place, placement in places)
    return frozenset(mesh.mesh[index].flatten().tolist())
