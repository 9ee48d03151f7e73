"""FullyShardedDataParallel: each rank holds a stretch of each unit's parameters, laid end to end."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradlens_otel.loop.engines.base import CHANGED, UNKNOWN, Engine, gradient_of
from gradlens_otel.loop.engines.pieces import WHOLE, LocalGradients, Replicas, Sharding, Unavailable
from gradlens_otel.torch_access.hooks.internals import ranks_of, world_size


class Fsdp1(Engine):
    name = "fsdp1"
    waits_in = (
        ("torch.distributed.fsdp.fully_sharded_data_parallel", "_pre_forward_unshard"),
        ("torch.distributed.fsdp._runtime_utils", "_pre_backward_hook"),
        ("torch.distributed.fsdp._runtime_utils", "_post_backward_hook"),
        ("torch.distributed.fsdp._runtime_utils", "_post_backward_final_callback"),
    )

    def claims(self) -> bool:
        return bool(self._layout.flat.units or self._layout.flat.error)

    def attach(self) -> Unavailable | None:
        layout = self._layout
        try:
            if layout.flat.error is not None:
                return self._changed(layout.flat.error)
            self._cuts = [list(self._cuts_of(unit)) for unit in layout.flat.units]
            self._shardings = [self._work_out(by_hand) for by_hand in (False, True)]
        except CHANGED as error:
            return self._changed(error)
        # Backward reaches a unit as one, so within it the reverse of the model's order has to do.
        self._members = [layout.members(leaf)[::-1] for leaf in layout.leaves]
        return super().attach()

    def _after_backward(self) -> Callable[[list[int]], object]:
        return lambda order: self._ready([one for leaf in order for one in self._members[leaf]])

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        tensors = list(map(gradient_of, self._layout.parameters))  # of those that FSDP ignores
        try:
            for unit, cuts in zip(self._layout.flat.units, self._cuts, strict=True):
                if not unit.state._sync_gradients:
                    return None
                if (gradient := unit.flat.grad) is None:
                    continue
                if gradient.shape != unit.flat._sharded_size:
                    return None  # it was left whole by no_sync(), and is not reduced
                nothing = gradient[:0]
                for position, cut, original in cuts:
                    if original is None:
                        tensors[position] = gradient[cut]
                    elif original.requires_grad:  # zero_grad() clears these, and leaves the flat one
                        tensors[position] = nothing if original.grad is None else original.grad
        except CHANGED as error:
            return self._changed(error)
        return LocalGradients(tensors, self._shardings[by_hand])

    def weights(self) -> Sequence[Tensor | None]:
        tensors = list(self._layout.parameters)
        for unit, cuts in zip(self._layout.flat.units, getattr(self, "_cuts", ()), strict=False):
            shard = getattr(unit.flat, "_local_shard", unit.flat).detach()
            for position, cut, _ in cuts:
                tensors[position] = shard[cut]
        return tensors

    def replicas(self) -> Replicas | None:
        tensors: dict[int, Any] = {}
        groups, weights = [], self.weights()
        for unit, cuts in zip(self._layout.flat.units, self._cuts, strict=True):
            state = unit.state
            group = getattr(state, "_inter_node_pg", None) if _is_sharded(unit) else state.process_group
            if group is not None:
                groups.append(group)
                if group is groups[0]:
                    tensors |= {position: weights[position] for position, _, _ in cuts}
        return Replicas(ranks_of(groups[0]), tensors) if groups else None

    def _cuts_of(self, unit: Any) -> Iterator[tuple[int, slice, Tensor | None]]:
        originals = unit.flat._params or [None] * len(unit.stand_ins)
        for one, info, original in zip(unit.stand_ins, unit.flat._shard_param_infos, originals, strict=True):
            start, size = (info.offset_in_shard, info.numel_in_shard) if info.in_shard else (0, 0)
            if (position := self._layout.positions.get(id(one))) is not None:
                yield position, slice(start, start + size), original

    def _work_out(self, by_hand: bool) -> Sharding:
        layout = self._layout
        shards, groups = np.zeros(len(layout.parameters)), set()
        reduced = True
        for unit, cuts in zip(layout.flat.units, self._cuts, strict=True):
            ranks, across = ranks_of(unit.state.process_group), getattr(unit.state, "_inter_node_pg", None)
            reduced &= len(ranks) * (1 if across is None else world_size(across)) == world_size()
            groups.add(ranks if _is_sharded(unit) else ())
            shards[[position for position, _, _ in cuts]] = len(ranks) if _is_sharded(unit) else 1
        reduced &= not any(layout.parameters[i].requires_grad for i in np.flatnonzero(shards == 0))
        if not reduced and not by_hand and world_size() > 1:
            return UNKNOWN
        if not (groups := groups - {()}):
            return WHOLE
        ranks = groups.pop() if len(groups) == 1 else tuple(range(world_size()))
        return Sharding(None, ranks, np.maximum(shards, 1) / len(ranks))


def _is_sharded(unit: Any) -> bool:
    return bool(unit.state._handle.uses_sharded_strategy)
