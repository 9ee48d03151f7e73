"""torch.distributed.pipelining: a rank holds some stages, whose gradients are final when a schedule's step ends."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from gradlens_otel.loop.engines.base import CHANGED, Call, Tap, UnchangedLoop
from gradlens_otel.loop.engines.dtensor import DTensors
from gradlens_otel.loop.engines.pieces import LocalGradients, Sharding, Stage, Unavailable
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.internals import current_backward, ranks_of, world_size

_STAGE = "torch.distributed.pipelining.stage"
_SCHEDULE = "torch.distributed.pipelining.schedules"
SCHEDULES = ("PipelineScheduleSingle", "PipelineScheduleMulti")


class Pipeline(DTensors):
    name, patching, can_skip, pipelines = "pipelining", True, False, True

    @staticmethod
    def taps(loop: UnchangedLoop) -> Iterable[Tap]:
        """Some schedules never call backward(). A torch optimizer ends the step, as in any other loop."""
        training: set[int] = set()  # the schedules that are in such a step

        def begin() -> None:
            if loop.find_engine() is not None:
                loop.add_loss(None, None)

        def step(original: Call, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not loop.is_followed() or not getattr(schedule, "_has_backward", True):
                return original(schedule, *args, **kwargs)
            loop.guard(begin)
            try:
                training.add(id(schedule))
                return loop.hiding_backward(original, schedule, *args, **kwargs)
            finally:
                training.discard(id(schedule))

        def note(schedule: Any, loss: Tensor) -> None:
            count = schedule._n_microbatches if getattr(schedule, "scale_grads", False) else 1
            loop.add_loss(loss, loss.detach().float() / count)

        def stage_loss(original: Call, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
            loss = original(schedule, *args, **kwargs)
            if id(schedule) in training:
                loop.guard(note, schedule, loss)
            return loss

        module = sys.modules.get(_SCHEDULE)
        steps = [(getattr(module, name, None), "step", step) for name in SCHEDULES]
        return [*steps, (getattr(module, "_PipelineSchedule", None), "_compute_loss", stage_loss)]

    def claims(self) -> bool:
        if (module := sys.modules.get(_STAGE)) is None:
            return False
        stages = instances(module._PipelineStageBase)
        found = [one for one in stages if "submod" in vars(one) and self._holds(one)]
        self._stages = sorted(found, key=lambda one: one.stage_index)
        if found:
            self._find_wrappers()
            self.clippable = len(found) == found[0].num_stages
        return bool(found)

    def attach(self) -> Unavailable | None:
        def after(schedule: Any) -> None:
            stages = getattr(schedule, "_stages", None) or [schedule._stage]
            if getattr(schedule, "_has_backward", True) and any(map(self._holds, stages)):  # not in eval()
                self._ready([])

        def step(original: Callable[..., Any], schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
            waiting.clear()
            result = original(schedule, *args, **kwargs)
            self._hooks.guard(after, schedule)
            return result

        def reduce(original: Callable[..., Any], stage: Any, /, *args: Any, **kwargs: Any) -> Any:
            """For a step that had begun when the pipeline was found."""
            result = original(stage, *args, **kwargs)
            if id(stage) in waiting:
                waiting.remove(id(stage))
                if not waiting:
                    self._ready([])
            return result

        waiting = set(map(id, self._stages))
        self._hooks.detach()
        try:
            first = self._stages[0]
            later = {
                self._layout.modules.path_of(module): stage.stage_index
                for stage in self._stages[1:]
                for module in stage.submod.modules()
                if id(module) in self._layout.modules
            }
            last = any(one.is_last for one in self._stages)
            self._stage = Stage(ranks_of(first.group), first.stage_index, last, later)
            if hasattr(kind := sys.modules[_STAGE]._PipelineStageBase, "perform_reduce_grad"):
                self.patches.function(kind, "perform_reduce_grad", reduce)
            for name in SCHEDULES:
                self.patches.function(getattr(sys.modules[_SCHEDULE], name), "step", step)
        except CHANGED as error:
            return self._changed(error)
        return None

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        return None if current_backward() != -1 else super().gradients(by_hand)

    def _holds(self, stage: Any) -> bool:
        return any(id(one) in self._layout.modules for one in stage.submod.modules())

    def _span(self) -> int:
        return world_size() // len(self._stage.ranks)

    def _work_out(self, gradients: list[Any], by_hand: bool) -> Sharding:
        own, stage = super()._work_out(gradients, by_hand), self._stage
        if own.unknown_reason is not None or len(stage.ranks) == 1:
            return own
        if own.shares is None or own.weight_shares is None:
            return Sharding(None, stage.ranks, np.ones(len(gradients)), stage=stage)
        share = len(own.ranks) / self._span()
        shares, weight_shares = own.shares * share, own.weight_shares * share
        everyone = tuple(range(world_size()))
        return own._replace(ranks=everyone, shares=shares, weight_shares=weight_shares, stage=stage)
