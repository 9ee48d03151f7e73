"""Runs the sampled collectors: activations, dead units and weights."""

import logging
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradlens_otel.collectors.copier import HostCopier
from gradlens_otel.collectors.hooks.forward import ForwardHook
from gradlens_otel.collectors.hooks.global_hooks import FORWARD
from gradlens_otel.collectors.hooks.internals import (
    current_backward,
    is_capturing,
    is_transformed,
    unobserved,
)
from gradlens_otel.collectors.model.layout import Layout
from gradlens_otel.collectors.model.optimizers import OptimizerMask, Optimizers
from gradlens_otel.collectors.signals.activations import Activations, ActivationSample, measurable
from gradlens_otel.collectors.signals.dead_units import DeadSample, FiringWindows
from gradlens_otel.collectors.signals.flops import Count, FlopCounter
from gradlens_otel.collectors.signals.schedule import Schedule
from gradlens_otel.collectors.signals.weights import Update, WeightNorms, Weights
from gradlens_otel.guard import Health

_MOST_CALLS = 64  # of one module in one step, which bounds the cost of a long loop


@dataclass(slots=True)
class Sampled:
    """What a step's sampling gave."""

    full: bool = False  # a round began with this step, so older activation figures are out of date
    activations: ActivationSample | None = None
    dead_units: DeadSample | None = None
    weights: WeightNorms | None = None  # before the step's update
    update: Update | None = None
    flops: Count | None = None


class Sampler:
    """A round begins with one fully sampled step. Dead units may need some more, to see enough rows."""

    def __init__(
        self, hook: ForwardHook, every: int | None, copier: HostCopier, optimizers: Optimizers, health: Health
    ) -> None:
        self.hook = hook
        self.weights = Weights(copier)
        self._flops_guard = health.guard("mfu")
        self.flops = FlopCounter(self._flops_guard)
        self.on_first_call: Callable[[], None] = lambda: None  # of a sampled step
        self._copier = copier
        self._optimizers = optimizers
        self._schedule = Schedule(every)
        self._activations = Activations(copier)
        self._dead_units = FiringWindows(copier)
        self._activations_guard = health.guard("activations")
        self._dead_guard = health.guard("dead_units")
        self._weights_guard = health.guard("weights")
        self._result: Sampled | None = None  # None on a step that is not sampled
        self._calls: Counter[int] = Counter()
        self._seen_forward: set[int] = set()
        self._saw_training = self._blind = False
        self._backwards = 0  # in this step
        self._absences = 0  # of the hook, before this step
        self._again = False  # this step stands in for one that the hook missed
        self._logged_since_hold = False
        self._samples: float | None = None

    @property
    def busy(self) -> bool:
        return self._result is not None or self.weights.holding

    def begin(self, full: bool, lean: bool = False) -> None:
        """Sample the coming step."""
        self._result = Sampled(full)
        self._calls.clear()
        self._seen_forward.clear()
        self._backwards = 0
        self._dead_units.start_step(new_round=full and not lean)
        self.flops.begin(full)
        self._absences = FORWARD.absences
        self.hook.attach()
        self.hook.listener = self._on_forward

    def stop(self) -> None:
        self.hook.detach()
        self._result = None
        self._activations.discard()
        self.weights.discard()

    @unobserved
    def after_backward(self, layout: Layout) -> None:
        if is_capturing():
            return
        if self.weights.holding and self._logged_since_hold and not self._optimizers.trained(layout).any():
            self._finish_update(layout)  # written by hand, somewhere between the last backward and this one
        result = self._result
        if result is None:
            return
        self._backwards += 1
        if self._backwards == 1:
            self._dead_guard(self._dead_units.observe_gradients, layout, self._samples)
            if result.full:
                result.weights = self._weights_guard(self.weights.norms, layout)
            if result.weights is not None and not self.weights.compared:
                self._weights_guard(self.weights.hold, layout, result.weights)
                self._logged_since_hold = False

    def after_optimizer(self, share: OptimizerMask) -> None:
        if self.weights.holding:
            self._weights_guard(self.weights.compare, share.mask)

    def finish(
        self, layout: Layout, seconds: float | None, samples: float | None, urgent: bool
    ) -> Sampled | None:
        """End the step and prepare the next. `urgent` asks for a sample whatever the budget says."""
        self._logged_since_hold, self._samples = True, samples
        if self._result is not None and is_capturing():
            return None  # the sample goes on into the next step
        if self.weights.compared:
            self._finish_update(layout)
        result, self._result = self._result, None
        self.flops.seconds += seconds or 0.0
        more_rows = again = False
        if result is not None:
            result.activations = self._activations_guard(unobserved(self._activations.finish))
            result.dead_units = self._dead_guard(unobserved(self._dead_units.finish))
            unbroken = self._absences == FORWARD.absences or self.hook.compiled
            if self.flops.counting and unbroken:
                result.flops = self._flops_guard(self.flops.finish, layout, self.hook.compiled)
            self.flops.counting = False
            again = self._again = result.full and not (unbroken or self._calls or self._again)
            more_rows = self._dead_units.waiting and self._schedule.every is None
            if result.full and self._backwards and unbroken:
                self._say_if_blind(layout)
        cost = self._activations_guard.seconds + self._dead_guard.seconds + self._weights_guard.seconds
        due = self._schedule.is_due(seconds, cost, on_device=self._copier.sent > 0) or urgent or again
        if due or more_rows:
            self.begin(full=due, lean=self._schedule.lean and not urgent)
        else:
            self.hook.detach()
        return result

    def _finish_update(self, layout: Layout) -> None:
        update = self._weights_guard(self.weights.finish, self._optimizers.trained(layout))
        self._result = self._result or Sampled()
        self._result.update = update

    def _say_if_blind(self, layout: Layout) -> None:
        scripted = any(isinstance(root, torch.jit.ScriptModule) for root in layout.roots.values())
        # Once is not enough: the monitor may have been started between a forward and its backward.
        blind_before, self._blind = self._blind, not self._calls
        if self._blind and blind_before and not scripted and _compiler_has_run():
            self.hook.compiled = True  # inside a compiled function, which only shows by our seeing nothing
        if self.hook.compiled or scripted:
            self.hook.detach()
            reason = "scripted" if scripted else "compiled"
            message = f"activation figures are absent, since hooks cannot see into {reason} code."
            self._activations_guard.unavailable(reason, message, logging.INFO)

    def _on_forward(self, layer: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if self.flops.counting:
            self._flops_guard(self.flops.observe, layer, module, output, self.hook.roots)
        result = self._result
        if result is None or not torch.is_grad_enabled():
            return
        if self._activations_guard(self._counts, module):
            self._dead_guard(self._observe_units, layer, module, inputs)
            if result.full:
                self._activations_guard(self._observe, layer, module, inputs, output)

    def _counts(self, module: nn.Module) -> bool:
        """Whether a call is part of training, and not one that was already measured."""
        key = id(module)
        if is_transformed() or is_capturing() or self._calls[key] >= _MOST_CALLS:
            return False
        if current_backward() == -1:
            self._seen_forward.add(key)
        elif key in self._seen_forward:
            return False  # recomputed. Reentrant checkpointing has gradients on only when it recomputes.
        # A model may be trained in eval mode, so that mode means evaluation only beside training.
        self._saw_training |= module.training
        if not module.training and self._saw_training and not self.hook.any_root_training():
            return False
        if not self._calls:
            self.on_first_call()
        self._calls[key] += 1
        return True

    @unobserved
    def _observe_units(self, layer: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._dead_units.observe(layer, module, measurable(inputs))

    @unobserved
    def _observe(self, layer: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._activations.observe(layer, module, measurable(inputs), measurable(output))


def _compiler_has_run() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and frames.FRAME_COUNTER > 0
