"""torch.distributed.pipelining: a rank holds some stages, whose gradients are final when a schedule's step ends."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gradlens_otel.collectors.engines.base import LocalGradients, Sharding, Stage, Unavailable
from gradlens_otel.collectors.engines.dtensor import DTensors
from gradlens_otel.collectors.engines.plain import CHANGED
from gradlens_otel.collectors.hooks.internals import current_backward, ranks_of, world_size
from gradlens_otel.heap import instances

_STAGE = "torch.distributed.pipelining.stage"
SCHEDULES = ("PipelineScheduleSingle", "PipelineScheduleMulti")


class Pipeline(DTensors):
    name, patching = "pipelining", True

    def claims(self) -> bool:
        if (module := sys.modules.get(_STAGE)) is None:
            return False
        found = [
            one for one in instances(module._PipelineStageBase) if "submod" in vars(one) and self._holds(one)
        ]
        self._stages = sorted(found, key=lambda one: one.stage_index)
        if found:
            self._find_wrappers()
            self.clippable = len(found) == found[0].num_stages
        return bool(found)

    def attach(self, on_ready: Callable[[list[int]], object]) -> Unavailable | None:
        def after(schedule: Any) -> None:
            stages = stages_of(schedule)
            if getattr(schedule, "_has_backward", True) and any(map(self._holds, stages)):  # not in eval()
                on_ready([])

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
                    on_ready([])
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
                self.patches.function(
                    getattr(sys.modules["torch.distributed.pipelining.schedules"], name), "step", step
                )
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
        if own.doubt is not None or len(stage.ranks) == 1:
            return own
        if own.shares is None or own.weight_shares is None:
            return Sharding(None, stage.ranks, np.ones(len(gradients)), stage=stage)
        share = len(own.ranks) / self._span()
        shares, weight_shares = own.shares * share, own.weight_shares * share
        return own._replace(
            ranks=tuple(range(world_size())), shares=shares, weight_shares=weight_shares, stage=stage
        )


def stages_of(schedule: Any) -> list[Any]:
    return getattr(schedule, "_stages", None) or [schedule._stage]
