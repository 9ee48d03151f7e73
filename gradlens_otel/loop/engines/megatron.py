"""megatron-core: layers are split over ranks by marks on their parameters, and gradients are in `main_grad`."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradlens_otel.loop.engines.base import CHANGED, UNKNOWN, Call, Tap, UnchangedLoop, gradient_of
from gradlens_otel.loop.engines.ddp import reduced_by, wrappers_of
from gradlens_otel.loop.engines.pieces import WHOLE, LocalGradients, Replicas, Sharding, Stage, Unavailable
from gradlens_otel.loop.engines.stepping import Stepping
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.internals import current_backward, has_peers, ranks_of, world_size
from gradlens_otel.torch_access.loss_graph import leaves

_OPTIMIZERS = "megatron.core.optimizer.optimizer"
_STEPPERS = ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer")


class Megatron(Stepping):
    """Its layers alone, with no wrapper, leave their gradients in `.grad` at the end of backward."""

    name, pipelines = "megatron", True
    waits_in = (
        *(
            (
                "megatron.core.distributed.param_and_grad_buffer",
                f"_ParamAndGradBucketGroup.{when}_{what}_sync",
            )
            for when in ("start", "finish")
            for what in ("param", "grad")
        ),
        *(
            ("megatron.core.tensor_parallel.mappings", name)
            for name in ("_reduce", "_gather_along_first_dim", "_reduce_scatter_along_first_dim")
        ),
        ("megatron.core.pipeline_parallel.p2p_communication", "P2PCommunicator._communicate"),
    )
    _optimizer: Any = None
    _key: object = None
    _cuts: list[slice] | None = None  # under the distributed optimizer

    @staticmethod
    def taps(loop: UnchangedLoop) -> Iterable[Tap]:
        def note(output: Any) -> None:
            if (engine := loop.find_engine(output)) is not None and engine.stepper is not None:
                engine.show_loss(loop, output)  # the schedule's backward may get a loss that has been freed

        def with_loss(original: Call, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if loop.is_followed() and torch.is_grad_enabled():
                loop.guard(lambda: note(result[0]))
            return result

        schedules = sys.modules.get("megatron.core.pipeline_parallel.schedules")
        return [(schedules, "forward_step_calc_loss", with_loss)]

    @staticmethod
    def find_model(output: Tensor | None) -> Any:
        """All the chunks that the optimizer of this output trains."""
        if output is None or not (optimizers := _optimizers()):
            return None
        reached = list(leaves(output))
        optimizer = next((one for one in optimizers if trains(one, reached)), None)
        if optimizer is None and len(optimizers) == 1:  # recomputation hides the parameters
            optimizer = optimizers[0]
        wrappers = instances(sys.modules["megatron.core.distributed"].DistributedDataParallel)
        wrappers = [one for one in wrappers if trains(optimizer, one.parameters())]
        wrappers.sort(key=lambda one: getattr(one.module, "vp_stage", None) or 0)
        chunks = {f"chunk{number}": one for number, one in enumerate(wrappers)}
        return chunks if len(chunks) > 1 else next(iter(wrappers), None)

    @property
    def stepper(self) -> object:
        return self._optimizer

    def claims(self) -> bool:
        self._state: Any = sys.modules.get("megatron.core.parallel_state")
        marks = {"main_grad", "tensor_model_parallel"}
        if self._state is None or not has_peers():
            return False
        return any(vars(one).keys() & marks for one in self._layout.parameters)

    def attach(self) -> Unavailable | None:
        marks = ("placements", "__fsdp_param__")
        self._with_fsdp = any(hasattr(one, mark) for one in self._layout.parameters for mark in marks)
        try:
            if (module := sys.modules.get(_OPTIMIZERS)) is not None:
                self._follow([getattr(module, name) for name in _STEPPERS], "step")
                any(map(self._is_ours, _optimizers()))
        except CHANGED as error:
            return self._changed(error)
        if hasattr(
            schedules := sys.modules.get("megatron.core.pipeline_parallel.schedules"), "custom_backward"
        ):
            self._tracker.follow_backward(self.patches, schedules, "custom_backward")
        self.patching = module is not None  # otherwise it may yet be imported
        if not self._is_wrapped():
            return super().attach()
        self._hooks.detach()
        return None

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        if self._with_fsdp:
            return Unavailable("engine_feature", "they cannot be read under Megatron with FSDP")
        parameters, wrapped = self._layout.parameters, self._is_wrapped()
        if (wrapped or self._optimizer is not None) and current_backward() != -1:
            return None
        if by_hand and self._optimizer is not None:
            return None  # its step will be read
        try:
            if (key := (by_hand, wrapped, id(self._optimizer))) != self._key:
                self._cuts = self._find_cuts()
                self._sharding, self._key = self._work_out(by_hand or wrapped), key
            if not wrapped:
                return LocalGradients(list(map(gradient_of, parameters)), self._sharding)
            gradients = self._cut([vars(one).get("main_grad") for one in parameters])
            return LocalGradients(gradients, self._sharding)
        except CHANGED as error:
            return self._changed(error)

    def weights(self) -> Sequence[Tensor | None]:
        """The optimizer's own if it has them, in which no update is lost to rounding."""
        parameters = self._layout.parameters
        pairs = zip(parameters, self._cut([one.detach() for one in parameters]), strict=True)
        return [own if (main := vars(one).get("main_param")) is None else main for one, own in pairs]

    def replicas(self) -> Replicas | None:
        if not self._is_wrapped():
            return None
        dense = {i: one for i, one in enumerate(self._layout.parameters) if not _is_expert(one)}
        return Replicas(ranks_of(self._state.get_data_parallel_group(with_context_parallel=True)), dense)

    def loss_scale(self) -> tuple[Tensor | float, int] | None:
        scale = None if self._optimizer is None else _loss_scale_of(self._optimizer)
        return None if scale is None else (scale, self._steps)

    def _is_wrapped(self) -> bool:
        return any("main_grad" in vars(one) for one in self._layout.parameters)

    def _is_ours(self, stepper: Any) -> bool:
        if stepper is not self._optimizer and trains(stepper, self._layout.parameters):
            self._optimizer = stepper
        return stepper is self._optimizer

    def _rates(self) -> list[Any]:
        return [group.get("lr") for group in self._optimizer.param_groups if group["params"] or self._cuts]

    def _was_applied(self, result: Any) -> bool:
        return bool(result[0])

    def _find_cuts(self) -> list[slice] | None:
        """The distributed optimizer has only its own stretch of each gradient reduced."""
        parts = [one for one in _parts(self._optimizer) if hasattr(one, "ddp_config")]
        if not parts:
            return None
        self._copies = parts[0].ddp_config.num_distributed_optimizer_instances
        cuts = []
        for one in self._layout.parameters:
            owner = next((part for part in parts if one in part.model_param_gbuf_map), None)
            span: Any = owner and owner._get_model_param_range_map(one)["param"]
            cuts.append(slice(span.start, span.end) if owner else slice(0 if one.requires_grad else None))
        return cuts

    def _cut(self, tensors: list[Any]) -> list[Tensor | None]:
        if self._cuts is None:
            return tensors
        pairs = zip(tensors, self._cuts, strict=True)
        return [None if one is None else one.view(-1)[cut] for one, cut in pairs]

    def _work_out(self, reduced: bool) -> Sharding:
        state, parameters = self._state, self._layout.parameters
        replicas = state.get_data_parallel_group(with_context_parallel=True)
        split = state.get_tensor_model_parallel_group()
        if not reduced and not self._needs_no_reduction(replicas):
            return UNKNOWN
        pipeline = state.get_pipeline_model_parallel_group()
        experts = any(map(_is_expert, parameters))
        if world_size() == 1 or (world_size(replicas) == world_size() and self._cuts is None and not experts):
            return WHOLE
        sizes = {False: (world_size(replicas), world_size(split))}
        if experts:
            copies = world_size(state.get_expert_data_parallel_group())
            sizes[True] = (copies, state.get_expert_tensor_parallel_world_size())
        shares = np.zeros(len(parameters))
        for position, one in enumerate(parameters):
            copies, pieces = sizes[_is_expert(one)]
            copies = self._copies if self._cuts is not None and one.requires_grad else copies
            pieces = 1 if getattr(one, "tensor_model_parallel", False) else pieces
            if not getattr(one, "shared", False):  # the last stage's copy of a tied embedding
                shares[position] = 1 / copies / pieces
        stage, index = None, state.get_pipeline_model_parallel_rank()
        if len(ranks := ranks_of(pipeline)) > 1:
            stage = Stage(ranks, index, last=index == len(ranks) - 1)
        return Sharding(None, tuple(range(world_size())), shares, stage=stage)

    def _needs_no_reduction(self, replicas: Any) -> bool:
        """Of bare layers, under torch's DDP or none."""
        trained = [one for one in self._layout.parameters if one.requires_grad]
        marks = ("sequence_parallel", "shared_embedding")
        if any(getattr(one, mark, False) for one in trained for mark in marks):
            return False
        if world_size(replicas) == 1:
            return True
        wrappers = [one for one in wrappers_of(self._layout) if one.process_group is replicas]
        return set(map(id, trained)) <= set().union(*map(reduced_by, wrappers))


def trains(optimizer: Any, parameters: Iterable[Tensor]) -> bool:
    """Any of them. A rank's part of the distributed optimizer may hold none, so its model is asked."""
    wanted = {id(one) for p in parameters for one in (p, vars(p).get("main_param", p))}
    for part in _parts(optimizer):
        chunks = getattr(part, "model_chunks", None)
        held = [one for chunk in chunks for one in chunk.parameters()] if chunks else part.get_parameters()
        if not wanted.isdisjoint(map(id, held)):
            return True
    return False


def _optimizers() -> list[Any]:
    """The outermost ones."""
    module = sys.modules.get(_OPTIMIZERS)
    return [] if module is None else instances(module.ChainedOptimizer) or instances(module.MegatronOptimizer)


def _loss_scale_of(optimizer: Any) -> Any:
    """The factor by which `optimizer.scale_loss` multiplies, or None."""
    scaler = next((getattr(one, "grad_scaler", None) for one in _parts(optimizer)), None)
    return None if scaler is None else scaler.scale


def _parts(optimizer: Any) -> list[Any]:
    parts = [] if optimizer is None else getattr(optimizer, "chained_optimizers", [optimizer])
    return [one for one in parts if not getattr(one, "is_stub_optimizer", False)]


def _is_expert(parameter: Tensor) -> bool:
    return not getattr(parameter, "allreduce", True)
