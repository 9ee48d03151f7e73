"""DeepSpeed: as the engine steps, each rank holds its partition of the gradient, reduced and not yet clipped."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradlens_otel.loop.engines.base import CHANGED, Call, Tap, UnchangedLoop
from gradlens_otel.loop.engines.pieces import WHOLE, LocalGradients, Replicas, Sharding, Unavailable
from gradlens_otel.loop.engines.stepping import Stepping
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.internals import current_backward, ranks_of, world_size

_STAGES_1_2, _STAGE_3, _BF16 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer"
_STAGE_0 = ("FP16_Optimizer", "FP16_UnfusedOptimizer")  # like a bare optimizer, these leave `.grad` whole
Pieces = Iterator[tuple[Tensor, Tensor | None]]  # a parameter, and this rank's piece if it has one
Cuts = list[tuple[Tensor, slice]]  # where each parameter of a group is in this rank's partition

_ZERO, _STAGE3 = "deepspeed.runtime.zero", "DeepSpeedZeroOptimizer_Stage3"


class DeepSpeed(Stepping):
    name = "deepspeed"
    waits_in = (
        ("deepspeed.runtime.engine", "DeepSpeedEngine.allreduce_gradients"),
        (f"{_ZERO}.stage_1_and_2", "DeepSpeedZeroOptimizer.average_tensor"),
        (f"{_ZERO}.stage3", f"{_STAGE3}._{_STAGE3}__reduce_and_partition_ipg_grads"),
        (f"{_ZERO}.partitioned_param_coordinator", "PartitionedParameterCoordinator.fetch_sub_module"),
    )
    _engine: Any = None
    _sharding: Sharding | None = None

    @staticmethod
    def taps(loop: UnchangedLoop) -> Iterable[Tap]:
        def backward(original: Call, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            """It gives the loss back as it counts toward the step: divided by the accumulation, and not scaled."""
            if not loop.is_followed():
                return original(engine, *args, **kwargs)
            ours = loop.guard(loop.find_engine, model=engine)
            loss = loop.hiding_backward(original, engine, *args, **kwargs)
            if ours is not None and ours.stepper is engine:
                loop.guard(loop.add_loss, None, loss)
            return loss

        return [(_engine_class(), "backward", backward)]

    @staticmethod
    def find_model(output: Tensor | None) -> Any:
        found = [] if (kind := _engine_class()) is None else instances(kind)
        return next((one for one in found if vars(one).get("basic_optimizer") is not None), None)

    @property
    def stepper(self) -> object:
        return self._engine

    def claims(self) -> bool:
        if (kind := _engine_class()) is None:
            return False
        inside = [one for _, one in self._layout.modules.values() if isinstance(one, kind)]
        found = inside or [one for one in instances(kind) if self._holds(vars(one).get("module"))]
        self._kind = kind
        self._found = [one for one in found if vars(one).get("basic_optimizer") is not None] or found
        return bool(found)

    def attach(self) -> Unavailable | None:
        self._hooks.detach()
        self._engine = self._found[-1]
        self._layout.note_copies()
        try:
            self._feature = self._unreadable()
            self._follow([self._kind], "_take_model_step")
        except CHANGED as error:
            return self._changed(error)
        return None

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        if by_hand or current_backward() != -1:
            return None
        if self._feature is not None:
            return Unavailable("engine_feature", f"they cannot be read under DeepSpeed with {self._feature}")
        try:
            if self._sharding is None:
                self._sharding = self._work_out()
            return LocalGradients(self._placed(self._gradient_pieces()), self._sharding)
        except CHANGED as error:
            return self._changed(error)

    def weights(self) -> Sequence[Tensor | None]:
        """The optimizer's own, in which no update is lost to rounding. A frozen parameter has none."""
        parameters = self._layout.parameters
        if self._sharding is None or self._optimizer_kind not in (_STAGES_1_2, _STAGE_3, _BF16):
            return parameters
        masters = zip(parameters, self._placed(self._weight_pieces()), strict=True)
        return [self._own(parameter) if master is None else master for parameter, master in masters]

    def replicas(self) -> Replicas | None:
        if self._optimizer_kind == _STAGE_3:
            return None
        dense = {i: one for i, one in enumerate(self._layout.parameters) if getattr(one, "allreduce", True)}
        return Replicas(tuple(range(world_size())), dense)

    def loss_scale(self) -> tuple[Tensor | float, int] | None:
        scale = None if self._engine is None else _loss_scale_of(self._engine)
        return None if scale is None else (scale, self._steps)

    def _holds(self, module: Any) -> bool:
        return module is not None and any(id(one) in self._layout.positions for one in module.parameters())

    def _is_ours(self, stepper: Any) -> bool:
        if stepper is not self._engine and stepper in self._found:
            self._engine, self._sharding = stepper, None
        return stepper is self._engine

    def _rates(self) -> list[Any]:
        return [group.get("lr") for group in self._engine.basic_optimizer.param_groups]

    def _was_applied(self, result: Any) -> bool:
        return not getattr(self._engine.optimizer, "overflow", False)

    @property
    def _optimizer_kind(self) -> str:
        return type(self._engine.optimizer).__name__

    def _unreadable(self) -> str | None:
        engine, kind = self._engine, self._optimizer_kind
        if len({id(one.module) for one in self._found}) > 1:
            return "several engines in one monitor. Watch each with its own"
        if engine.pipeline_parallelism or engine.mp_world_size > 1:
            return "its pipeline or tensor parallelism"
        if any(getattr(one, "use_muon", False) for one in self._layout.parameters):
            return "Muon, which overwrites them"
        if engine.has_moe_layers and kind != _STAGES_1_2:
            return "experts outside ZeRO 1 and 2"
        if kind in _STAGE_0 and engine.fp16_enabled():
            return "fp16 and no ZeRO, where its backward() may leave out the scale that its step divides by"
        bare = engine.optimizer is engine.basic_optimizer
        return None if bare or kind in (_STAGES_1_2, _STAGE_3, _BF16, *_STAGE_0) else kind

    def _work_out(self) -> Sharding:
        if self._optimizer_kind not in (_STAGES_1_2, _STAGE_3, _BF16):
            return WHOLE
        self._cuts = [] if self._optimizer_kind == _STAGE_3 else list(_cuts_of(self._engine.optimizer))
        if len(ranks := ranks_of(self._engine.optimizer.dp_process_group)) != world_size():
            raise ValueError("the partitions do not span all ranks")
        if len(ranks) == 1:
            return WHOLE
        trained = {id(parameter) for parameter, _ in self._gradient_pieces()}
        split = [id(one) in trained or hasattr(one, "ds_tensor") for one in self._layout.parameters]
        return Sharding(None, ranks, np.where(split, 1.0, 1 / len(ranks)))

    def _placed(self, pieces: Pieces) -> list[Tensor | None]:
        positions, parameters = self._layout.positions, self._layout.parameters
        placed: list[Tensor | None] = [None] * len(parameters)
        nothing = torch.empty(0, device=self._engine.device)
        for parameter, piece in pieces:
            if (position := positions.get(id(parameter))) is not None:
                placed[position] = nothing if piece is None else piece
        return placed

    def _gradient_pieces(self) -> Pieces:
        """Gradients that are offloaded have had their norms taken, on the device, and those serve."""
        optimizer, kind = self._engine.optimizer, self._optimizer_kind
        if kind == _STAGE_3:
            for number, group in enumerate(optimizer.fp16_groups):
                if optimizer.offload_optimizer:
                    yield from _offloaded(optimizer, group)
                else:
                    for one, piece in zip(group, optimizer.averaged_gradients[number], strict=True):
                        yield one, _unpadded(one, piece)
        elif kind == _STAGES_1_2:
            for number, group in enumerate(optimizer.bit16_groups):
                if optimizer.cpu_offload:
                    yield from _offloaded(optimizer, group)
                else:
                    yield from _listed(optimizer, number, self._cuts[number])
        elif kind == _BF16:
            yield from self._cut(optimizer.fp32_groups_gradient_flat_partition)
        else:
            yield from ((one, one.grad) for one in self._layout.parameters if one.grad is not None)

    def _weight_pieces(self) -> Pieces:
        optimizer, kind = self._engine.optimizer, self._optimizer_kind
        if kind != _STAGE_3:
            yield from self._cut(_masters_of(optimizer))
            return
        for group, flat in zip(optimizer.fp16_groups, optimizer.fp32_partitioned_groups_flat, strict=True):
            if len(flat) == sum(sizes := [one.partition_numel() for one in group]):  # or it is on a disk
                yield from zip(group, map(_unpadded, group, flat.detach().split(sizes)), strict=True)

    def _cut(self, partitions: list[Tensor]) -> Pieces:
        for cuts, partition in zip(self._cuts, partitions, strict=True):
            yield from ((one, partition.detach()[cut]) for one, cut in cuts)

    def _own(self, parameter: Any) -> Tensor | None:
        if hasattr(parameter, "ds_tensor"):
            whole = parameter.ds_tensor.numel() == parameter.partition_numel()
            return _unpadded(parameter, parameter.ds_tensor) if whole else None
        return parameter  # type: ignore[no-any-return]


def _engine_class() -> Any:
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


def _loss_scale_of(engine: Any) -> Any:
    """The factor by which `engine.backward` multiplies the loss, or None."""
    optimizer = engine.optimizer
    own = vars(engine).get("torch_autocast_z0_gradscaler")
    for scaler in (own, getattr(optimizer, "torch_autocast_gradscaler", None)):
        if scaler is not None:
            return scaler._scale
    if not engine.fp16_enabled():
        return None
    return float(optimizer.loss_scale) if type(optimizer).__name__ not in _STAGE_0 else None


def _offloaded(optimizer: Any, group: list[Tensor]) -> Pieces:
    norms = optimizer.norm_for_param_grads
    return ((one, norms.get(optimizer.get_param_id(one))) for one in group)


def _masters_of(optimizer: Any) -> Any:
    bf16 = type(optimizer).__name__ == _BF16
    return optimizer.fp32_groups_flat_partition if bf16 else optimizer.single_partition_of_fp32_groups


def _cuts_of(optimizer: Any) -> Iterator[Cuts]:
    """Below stage 3, a rank's partition is a stretch of all of a group's parameters, laid end to end.

    DeepSpeed's own `_hp_mapping` says the same, but is wrong under `round_robin_gradients`.
    """
    bf16, masters = type(optimizer).__name__ == _BF16, _masters_of(optimizer)
    for number, group in enumerate(optimizer.bf16_groups if bf16 else optimizer.round_robin_bit16_groups):
        offsets = list(accumulate((one.numel() for one in group), initial=0))[:-1]
        if hasattr(optimizer, "round_robin_bit16_offsets"):  # with padding between them
            offsets = optimizer.round_robin_bit16_offsets[number]
        size = len(masters[number])
        start = size * torch.distributed.get_rank(optimizer.real_dp_process_group[number])
        yield [
            (one, slice(*(min(max(end - start, 0), size) for end in (offset, offset + one.numel()))))
            for one, offset in zip(group, offsets, strict=True)
        ]


def _listed(optimizer: Any, number: int, cuts: Cuts) -> Pieces:
    pieces = (one for one in optimizer.averaged_gradients[number] if not hasattr(one, "_zero_padding"))
    # Padding may follow the last piece.
    held = dict(zip(map(id, optimizer.params_in_partition[number]), pieces, strict=False))
    for one, cut in cuts:
        if (0 if (piece := held.get(id(one))) is None else piece.numel()) != cut.stop - cut.start:
            raise ValueError("a piece is not of the size that its place says")
        yield one, piece


def _unpadded(parameter: Any, piece: Tensor) -> Tensor:
    """Stage 3 cuts each parameter into equal pieces, and the last ones end in memory that was never set."""
    size = piece.numel()
    real = parameter.ds_numel - size * torch.distributed.get_rank()
    return piece if real >= size else piece[: max(real, 0)]
