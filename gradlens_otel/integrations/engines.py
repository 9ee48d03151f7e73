"""Follows the engines that scale the loss, call backward or step by themselves, in a loop that calls no monitor."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.collectors.hooks.patches import Patches
from gradlens_otel.guard import Guard
from gradlens_otel.heap import instances
from gradlens_otel.integrations import discovery
from gradlens_otel.integrations.sums import added, one_value

Call = Callable[..., Any]
_DEEPSPEED, _MEGATRON = "deepspeed.runtime.engine", "megatron.core.optimizer.optimizer"


class Follower(Protocol):
    run: Any
    patches: Patches

    def search(self, loss: Tensor | None = None, model: Any = None) -> None: ...

    def is_followed(self) -> bool: ...

    def prefetched(self, original: Call, loader: Any) -> Any: ...


class Engines:
    """An engine may be imported after us. It has been by the time that an optimizer or a scaler is made."""

    def __init__(self, follower: Follower, guard: Guard, of_scalers: dict[str, Call]) -> None:
        self._follower, self._guard, self._of_scalers = follower, guard, of_scalers
        self._patched: set[tuple[Any, str]] = set()
        self._stepper: Callable[[], Any] = lambda: (
            None
        )  # whose steps are the run's, in place of the optimizers'
        self._scale_of: Call = lambda stepper: None
        self._loss: Tensor | None = None
        self._inside = False  # a call that shows the loss by itself
        self._from_schedule = False  # Megatron's, whose backward may get a loss that has been freed
        self._calls = 0
        for kind in (Optimizer, torch.amp.GradScaler):
            follower.patches.function(kind, "__init__", self._made)
        guard(self._patch)

    def takes(self, tensors: Sequence[Tensor], plain: bool) -> bool:
        """Call before a backward pass. True if it is an engine's, and needs no other attention."""
        if not self._inside:
            self._find(tensors[0] if tensors else None)
            if (stepper := self._stepper()) is not None and plain and not self._from_schedule:
                scale = self._scale_of(stepper)
                for loss in filter(Tensor.numel, tensors):
                    self._add(loss if scale is None else loss.detach().float() / scale)
        return self._inside or self._stepper() is not None

    def _made(self, original: Call, /, *args: Any, **kwargs: Any) -> None:
        self._guard(self._patch)
        original(*args, **kwargs)

    def _patch(self) -> None:
        module, scalers = sys.modules.get, torch.amp.GradScaler.__subclasses__()
        schedules = module("torch.distributed.pipelining.schedules")
        loaders = module("accelerate.data_loader")
        wanted: list[tuple[Any, str, Call]] = [
            (getattr(loaders, "DataLoaderShard", None), "__iter__", self._follower.prefetched),
            (getattr(loaders, "DataLoaderDispatcher", None), "__iter__", self._follower.prefetched),
            (getattr(module(_DEEPSPEED), "DeepSpeedEngine", None), "backward", self._deepspeed_backward),
            (
                module("megatron.core.pipeline_parallel.schedules"),
                "forward_step_calc_loss",
                self._megatron_loss,
            ),
            (getattr(schedules, "PipelineScheduleSingle", None), "step", self._schedule_step),
            (getattr(schedules, "PipelineScheduleMulti", None), "step", self._schedule_step),
            (getattr(schedules, "_PipelineSchedule", None), "_compute_loss", self._stage_loss),
            *((kind, name, wrapper) for kind in scalers for name, wrapper in self._of_scalers.items()),
        ]
        for owner, name, wrapper in wanted:
            if owner is not None and name in vars(owner) and (owner, name) not in self._patched:
                self._patched.add((owner, name))
                self._follower.patches.function(owner, name, wrapper)

    def _find(self, output: object) -> None:
        """It scans the heap, and so ever more seldom."""
        self._calls += 1
        if self._calls.bit_count() > 1 or self._stepper() is not None:
            return
        self._patch()
        run = self._follower.run
        if (kind := getattr(sys.modules.get(_DEEPSPEED), "DeepSpeedEngine", None)) is not None:
            found = instances(kind) if run is None else [one for one in run.roots if isinstance(one, kind)]
            self._follow_deepspeed(
                next((one for one in found if vars(one).get("basic_optimizer") is not None), None)
            )
        if self._follower.run is None and _MEGATRON in sys.modules and isinstance(output, Tensor):
            self._follow_megatron(output)

    def _follow_megatron(self, output: Tensor) -> None:
        """The optimizer of what made this output, with all the chunks that it trains."""
        from gradlens_otel.collectors.engines.megatron import loss_scale_of, trains

        module, reached = sys.modules[_MEGATRON], list(discovery.leaves(output))
        optimizers = instances(module.ChainedOptimizer) or instances(module.MegatronOptimizer)
        optimizer = next((one for one in optimizers if trains(one, reached)), None)
        if optimizer is None and len(optimizers) == 1:  # recomputation hides the parameters
            optimizer = optimizers[0]
        wrappers = instances(sys.modules["megatron.core.distributed"].DistributedDataParallel)
        if wrappers := [one for one in wrappers if trains(optimizer, one.parameters())]:
            wrappers.sort(key=lambda one: getattr(one.module, "vp_stage", None) or 0)
            chunks = {f"chunk{number}": one for number, one in enumerate(wrappers)}
            self._follow(chunks if len(chunks) > 1 else wrappers[0], optimizer, "step", loss_scale_of)

    def _follow_deepspeed(self, engine: Any) -> None:
        from gradlens_otel.collectors.engines.deepspeed import loss_scale_of

        run = self._follower.run
        if engine is not None and self._stepper() is None and (run is None or engine in run.roots):
            self._follow(engine, engine, "_take_model_step", loss_scale_of)

    def _follow(self, model: Any, stepper: Any, method: str, scale_of: Call) -> None:
        """After the monitor's own patch, so that it has seen a step by the time that this one logs it."""
        if self._follower.run is None:
            self._follower.search(model=model)
        if self._follower.run is not None:
            self._follower.patches.function(type(stepper), method, self._step)
            self._stepper, self._scale_of = weakref.ref(stepper), scale_of

    def _add(self, loss: object) -> None:
        self._follower.run.loop.switch(None)
        self._loss = added(self._loss, one_value(loss))

    def _step(self, original: Call, stepper: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(stepper, *args, **kwargs)
        if (run := self._follower.run) is not None:
            if stepper is self._stepper():
                loss, self._loss = self._loss, None
                run.loop.log(run.loop.step + 1, loss)
            else:
                run.note_foreign()
        return result

    def _within(self, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        outer = self._inside
        try:
            self._inside = True
            return original(*args, **kwargs)
        finally:
            self._inside = outer

    def _deepspeed_backward(self, original: Call, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It gives the loss back as it counts toward the step: divided by the accumulation, and not scaled."""
        if not self._follower.is_followed():
            return original(engine, *args, **kwargs)
        self._guard(self._follow_deepspeed, engine)
        loss = self._within(original, engine, *args, **kwargs)
        if engine is self._stepper() and self._follower.run is not None:
            self._guard(self._add, loss)
        return loss

    def _megatron_loss(self, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        def note(output: Any) -> None:
            self._find(output)
            self._from_schedule = self._stepper() is not None
            if self._from_schedule and isinstance(output, Tensor) and not output.ndim:
                # Only the last stage's is.
                self._add(output)

        result = original(*args, **kwargs)
        if self._follower.is_followed() and torch.is_grad_enabled():
            self._guard(lambda: note(result[0]))
        return result

    def _schedule_step(self, original: Call, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Some schedules never call backward(). A torch optimizer ends the step, as in any other loop."""

        def begin() -> None:
            self._calls += 1
            if self._follower.run is None and self._calls.bit_count() == 1:
                self._follower.search()
            if (run := self._follower.run) is not None:
                run.backward((), (), False)()

        if not self._follower.is_followed() or not getattr(schedule, "_has_backward", True):
            return original(schedule, *args, **kwargs)
        self._guard(begin)
        return self._within(original, schedule, *args, **kwargs)

    def _stage_loss(self, original: Call, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        def note(loss: Tensor) -> None:
            count = schedule._n_microbatches if getattr(schedule, "scale_grads", False) else 1
            run.backward([loss], [loss.detach().float() / count], False)()

        loss = original(schedule, *args, **kwargs)
        if self._inside and (run := self._follower.run) is not None:
            self._guard(note, loss)
        return loss
