"""FSDP2 and tensor parallelism: the squares of the ranks' shards add up to the gradient's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradlens_otel.loop.engines.base import UNKNOWN
from gradlens_otel.loop.engines.ddp import Ddp
from gradlens_otel.loop.engines.pieces import WHOLE, PartialGradient, Replicas, Sharding
from gradlens_otel.torch_access.model.layout import is_a, local

MOST_SUMMED = 1 << 19  # elements of partial gradients that a rank sends in a step


class DTensors(Ddp):
    name = "dtensor"
    waits_in = tuple(
        (f"torch.distributed.{package}._fsdp_param_group", f"FSDPParamGroup.{method}")
        for package in ("fsdp._fully_shard", "_composable.fsdp")
        for method in ("unshard", "wait_for_unshard", "post_backward", "finalize_backward")
    )

    def claims(self) -> bool:
        if claimed := any(hasattr(parameter, "placements") for parameter in self._layout.parameters):
            self._find_wrappers()  # DDP may reduce the rest
            self.name = "fsdp2" if self._has_fsdp() else self.name
        return claimed

    def weights(self) -> Sequence[Tensor | None]:
        parameters = self._layout.parameters
        return list(map(local, parameters)) if self._sharding.ranks else parameters

    def replicas(self) -> Replicas | None:
        """Hybrid sharding has them along the first dimension of its mesh."""
        groups: dict[tuple[int, ...], dict[int, Tensor]] = {}
        parameters: list[Any] = self._layout.parameters if self._has_fsdp() else []
        for position, one in enumerate(parameters):
            if hasattr(one, "placements") and one.placements[0].is_replicate():
                line = one.device_mesh.mesh[(slice(None), *one.device_mesh.get_coordinate()[1:])]
                groups.setdefault(tuple(sorted(line.tolist())), {})[position] = local(one)
        return Replicas(*next(iter(groups.items()))) if groups else super().replicas()

    def _work_out(self, gradients: list[Any], by_hand: bool) -> Sharding:
        placed = {i: one for i, one in enumerate(gradients) if hasattr(one, "placements")}
        if not placed:
            return super()._work_out(gradients, by_hand)
        if not by_hand and not self._spans_all(gradients, placed):
            return UNKNOWN
        weights = {i: one for i, one in enumerate[Any](self._layout.parameters) if hasattr(one, "placements")}
        kinds = {(one.device_mesh, one.placements): one for one in (*placed.values(), *weights.values())}
        holders = {kind: _holders(one) for kind, one in kinds.items()}
        ranks = max(holders.values(), key=len)
        if len(ranks) < 2:
            return WHOLE
        if not all(some <= ranks for some in holders.values()):
            ranks = frozenset().union(*(one.device_mesh.mesh.flatten().tolist() for one in kinds.values()))
        shares, weight_shares = np.ones((2, len(gradients))) / len(ranks)
        for some, own in ((placed, shares), (weights, weight_shares)):
            for position, one in some.items():
                own[position] *= len(holders[one.device_mesh, one.placements])
        partials, unknown = _partial_sums(placed, shares)
        return Sharding(None, tuple(sorted(ranks)), shares, weight_shares, partials, unknown)

    def _has_fsdp(self) -> bool:
        return any(is_a(module, "FSDPModule") for _, module in self._layout.modules.values())

    def _spans_all(self, gradients: list[Any], placed: dict[int, Any]) -> bool:
        # Tensor parallelism gives all ranks the same data, and so the same plain gradients. FSDP does not.
        spanned = max(math.prod(one.device_mesh.shape) for one in placed.values())
        return spanned == self._span() and not (self._has_fsdp() and self._has_unreduced(gradients))


def _holders(tensor: Any) -> frozenset[int]:
    """The ranks that hold one copy of a DTensor between them, this one included."""
    mesh = tensor.device_mesh
    places = zip(mesh.get_coordinate(), tensor.placements, strict=True)
    index = tuple(place if placement.is_replicate() else slice(None) for place, placement in places)
    return frozenset(mesh.mesh[index].flatten().tolist())


def _partial_sums(placed: dict[int, Any], shares: Any) -> tuple[list[PartialGradient], list[int]]:
    """The smallest are sent. Sizes are taken from the whole shapes, so that all ranks choose alike."""
    partials, unknown, room = [], [], MOST_SUMMED
    partial = [i for i, one in placed.items() if any(each.is_partial() for each in one.placements)]
    for position in sorted(partial, key=lambda i: placed[i].numel()):
        one = placed[position]
        sizes = zip(one.placements, one.device_mesh.shape, strict=True)
        terms = [(getattr(each, "reduce_op", None), size) for each, size in sizes if each.is_partial()]
        room -= one.numel()
        if room < 0 or any(how not in ("sum", "avg") for how, _ in terms):
            unknown.append(position)
            continue
        shares[position] /= math.prod(size for how, size in terms if how == "avg")
        places = zip(one.device_mesh.get_coordinate(), one.placements, strict=True)
        sharded = (place for place, each in places if not (each.is_partial() or each.is_replicate()))
        partials.append(PartialGradient(position, "-".join(map(str, sharded)), local(one).numel()))
    return partials, unknown
