"""How a gradient is spread over the ranks: reduced by DDP, sharded as DTensors, or in some way unknown."""

import math
import sys
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradlens_otel.collectors.model.layout import Layout, is_a
from gradlens_otel.collectors.model.scaler import instances
from gradlens_otel.records import Floats

_SEARCHES = (1, 10, 100)  # the reads at which the heap is searched for a wrapper that is still unknown


class Sharding(NamedTuple):
    """With no `ranks` and no `doubt`, this rank holds the whole gradient."""

    doubt: tuple[str, str] | None = None  # why the whole gradient cannot be known: a label and a sentence
    ranks: tuple[int, ...] = ()  # whose shards add up to it
    weights: Floats | None = None  # of this rank's square in each parameter's sum; 0 for one held whole


WHOLE = Sharding()
_UNKNOWN = (
    "unknown_reduction",
    "there are several ranks, and no DDP or DTensor spans them and all parameters. If you reduce the "
    "gradients yourself, call read_gradients() after that",
)
_PARTIAL = ("partial_gradient", "some gradients are partial sums, whose norm would take a collective")
_PIPELINE = ("pipeline", "this rank holds one stage of a pipeline")


def local(tensor: Any) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)  # type: ignore[no-any-return]


class Shardings:
    """Works out the spread once, and again when the model or its placements change."""

    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._wrappers: list[weakref.ref[DistributedDataParallel]] = []
        self._pipeline = False
        self._reads = 0
        self._key: object = None
        self._spread = WHOLE

    @property
    def under_ddp(self) -> bool:
        return bool(self._wrappers)

    def is_unsynced(self) -> bool:
        """Whether this backward ran under `no_sync`, so that a later one completes the gradient."""
        wrappers = (wrapper() for wrapper in self._wrappers)
        return any(w and not (w.require_backward_grad_sync or w.require_forward_param_sync) for w in wrappers)

    def follow(self, layout: Layout) -> None:
        if layout is not self._layout:
            self._layout, self._reads = layout, 0
        self._reads += 1
        if self._reads == 1 or (self._reads in _SEARCHES and self._spread.doubt is _UNKNOWN):
            ours = (w for w in instances(DistributedDataParallel) if _reduced_by(w) & layout.positions.keys())
            self._wrappers, self._key = [weakref.ref(wrapper) for wrapper in ours], None
            stages = sys.modules.get("torch.distributed.pipelining.stage")
            self._pipeline = stages is not None and any(
                stage.num_stages > 1
                and any(id(module) in layout.modules for module in stage.submod.modules())
                for stage in instances(stages._PipelineStageBase)
            )

    def of(self, layout: Layout, gradients: list[Any], by_hand: bool) -> Sharding:
        """`by_hand` is the user's word that whatever we cannot see has been reduced."""
        key = (by_hand, [None if one is None else getattr(one, "placements", ()) for one in gradients])
        if key != self._key:
            self._key, self._spread = key, self._work_out(layout, gradients, by_hand)
        return self._spread

    def _work_out(self, layout: Layout, gradients: list[Any], by_hand: bool) -> Sharding:
        world = dist.get_world_size()
        if world == 1:
            return WHOLE
        if self._pipeline:
            return Sharding(_PIPELINE)
        placed = {i: one for i, one in enumerate(gradients) if hasattr(one, "placements")}
        if any(placement.is_partial() for one in placed.values() for placement in one.placements):
            return Sharding(_PARTIAL)
        if not by_hand and not self._spans_world(layout, gradients, placed, world):
            return Sharding(_UNKNOWN)
        kinds = {(one.device_mesh, one.placements): one for one in placed.values()}
        holders = {kind: _holders(one) for kind, one in kinds.items()}
        ranks = max(holders.values(), key=len, default=frozenset())
        if len(ranks) < 2:
            return WHOLE
        if not all(some <= ranks for some in holders.values()):
            ranks = frozenset(range(world))
        weights = np.zeros(len(gradients))
        for position, one in placed.items():
            shards = len(holders[one.device_mesh, one.placements])
            weights[position] = shards / len(ranks) if shards > 1 else 0  # each replica brings its share
        return Sharding(None, tuple(sorted(ranks)), weights)

    def _spans_world(self, layout: Layout, gradients: list[Any], placed: dict[int, Any], world: int) -> bool:
        reduced: set[int] = set()
        for wrapper in filter(None, (reference() for reference in self._wrappers)):
            if dist.get_world_size(wrapper.process_group) == world:
                reduced |= _reduced_by(wrapper)
        present = (i for i, gradient in enumerate(gradients) if gradient is not None and i not in placed)
        plain = [i for i in present if id(layout.parameters[i]) not in reduced]
        if not placed:
            return not plain
        # Tensor parallelism gives all ranks the same data, and so the same plain gradients. FSDP does not.
        if plain and any(is_a(module, "FSDPModule") for _, module in layout.modules.values()):
            return False
        return max(math.prod(one.device_mesh.shape) for one in placed.values()) == world


def _reduced_by(wrapper: Any) -> set[int]:
    return {id(parameter) for parameter in getattr(wrapper, "_module_parameters", ())}


def _holders(tensor: Any) -> frozenset[int]:
    """The ranks that hold one copy of a DTensor between them, this one included."""
    mesh = tensor.device_mesh
    places = zip(mesh.get_coordinate(), tensor.placements, strict=True)
    index = tuple(place if placement.is_replicate() else slice(None) for place, placement in places)
    return frozenset(mesh.mesh[index].flatten().tolist())
