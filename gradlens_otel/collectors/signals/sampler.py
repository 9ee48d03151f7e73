"""Runs the signals on the steps that are sampled."""

# Python swallows an interrupt that comes while it closes an unfinished generator, so any() gets lists.
# ruff: noqa: C419

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradlens_otel.collectors.signals.activations import Activations
from gradlens_otel.collectors.signals.adam import AdamState
from gradlens_otel.collectors.signals.attention_routers import AttentionAndRouters
from gradlens_otel.collectors.signals.base import TURNS, CollectorContext, Events, Pending, Round, Signal
from gradlens_otel.collectors.signals.blame import Blame
from gradlens_otel.collectors.signals.chunked import measurable, unit_axis
from gradlens_otel.collectors.signals.compiled import CompiledActivations
from gradlens_otel.collectors.signals.dead_units import FiringWindows
from gradlens_otel.collectors.signals.deep import Deep
from gradlens_otel.collectors.signals.fingerprints import Fingerprints
from gradlens_otel.collectors.signals.flops import FlopCounter
from gradlens_otel.collectors.signals.saved_layers import SavedLayers
from gradlens_otel.collectors.signals.schedule import Schedule
from gradlens_otel.collectors.signals.weights import Weights
from gradlens_otel.config import SettingError, known
from gradlens_otel.loop.engines.pieces import LocalGradients, Unavailable
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.torch_access.hooks.global_hooks import FORWARD
from gradlens_otel.torch_access.hooks.internals import (
    compiler_has_run,
    current_backward,
    is_capturing,
    is_inferring_shapes,
    is_transformed,
    no_grad_no_modes,
)
from gradlens_otel.torch_access.model.layout import Layout, is_whole
from gradlens_otel.torch_access.model.optimizers import OptimizerMask
from gradlens_otel.torch_access.saved.insides import Unreadable
from gradlens_otel.torch_access.saved.operations import Graph

S = TypeVar("S", bound=Signal)

SIGNALS: list[type[Signal]] = [
    FiringWindows,
    Activations,
    CompiledActivations,
    Weights,
    AttentionAndRouters,
    AdamState,
    Fingerprints,
    FlopCounter,
    Deep,
    Blame,
]
_MOST_CALLS = 64  # of one module in one step, which bounds the cost of a long loop


class Sampler(Subscriber):
    """Between sampled steps, nothing here is called: `log()` only looks at `listening`, `next_due` and the schedule."""

    def __init__(self, context: CollectorContext) -> None:
        self.guard = context.health.guard("sampling")
        self.schedule = Schedule(context.settings.activations_every)
        self.listening = False  # this step is sampled
        self.next_due = math.inf
        self.cost = 0.0  # of all rounds so far, in seconds
        self.rows: float | None = None
        self._tracker = context.tracker
        self._hook, self._health, self._copier = context.tracker.hook, context.health, context.copier
        switches = context.settings.signals
        for name in switches:
            known(name, dict.fromkeys(kind.name for kind in SIGNALS), "signals: there is no signal")
        chosen = [kind(context) for kind in SIGNALS if switches.get(kind.name, True)]
        self._guards = {signal: context.health.guard(signal.name) for signal in chosen}
        self._subscribed: dict[Signal, Events] = {}
        self._calls: Counter[int] = Counter()
        self._seen_forward: set[int] = set()
        self._saved_uses: Counter[str] = Counter()
        self._passed: set[int] = set()  # autograd's nodes, since a kept graph may have several passes
        self._full = self._saw_training = self._saw_backward = self._blind = False
        self._absences = 0  # of the hook, before this step
        self._again = False  # this step stands in for one that the hook missed
        self._spread_from = -len(TURNS)  # the count of steps at which the last round began, if it is spread

    def signal(self, kind: type[S], asker: str) -> S:
        for one in self._guards:
            if isinstance(one, kind):
                return one
        why = "which the setting signals has turned off"
        raise SettingError(f"{asker} needs the signal {kind.name!r}, {why}.")

    def begin(self, layout: Layout, full: bool = False, at_once: bool = False) -> None:
        """Sample the coming step, for each signal that wants it and is not listening yet."""
        if not self.listening:
            self._calls.clear()
            self._seen_forward.clear()
            self._saved_uses.clear()
            self._passed.clear()
            self._full, self._saw_backward, self._absences = full, False, FORWARD.absences
        steps, may_spread = self.schedule.steps, self._copier.sent and not at_once
        if full:
            self._spread_from = steps if may_spread and self.schedule.leaves(len(TURNS)) else -len(TURNS)
        turn = steps - self._spread_from
        coming = Round(steps, full, self.rows, turn if turn in TURNS else None)
        for signal, guard in self._guards.items():
            if signal not in self._subscribed:
                guard(signal.start, coming, events := Events())
                if any(vars(events).values()):
                    self._subscribed[signal] = events
        self.listening = bool(self._subscribed)
        self.next_due = min((signal.due for signal in self._guards), default=math.inf)
        if turn + 1 in TURNS:
            self.next_due = 0
        if any([events.need_hook for events in self._subscribed.values()]):
            self._hook.attach()
            self._hook.listener = self._on_call
        else:
            self._hook.detach()

    def stop(self) -> None:
        self._hook.detach()
        self._subscribed, self.listening = {}, False
        for signal, guard in self._guards.items():
            guard(signal.discard)

    def backward_begins(self, outputs: Sequence[Any]) -> None:
        events = self._subscribed.values()
        if any([one.saved or (one.inputs and compiler_has_run()) for one in events]) and not is_capturing():
            self.guard(self._read_saved, outputs)

    def gradients_ready(self, gradients: LocalGradients | Unavailable | None, order: list[int]) -> None:
        if self.listening and isinstance(gradients, LocalGradients) and not is_capturing():
            self.guard(self._after_backward, self._tracker.layout, gradients)

    def after_update(self, optimizer: object, trained: OptimizerMask | None) -> None:
        if self.listening and trained is not None:
            self.guard(self._tell_without_grad, "optimizer", trained.mask)

    @no_grad_no_modes
    def _read_saved(self, outputs: Sequence[Any]) -> None:
        graph = Graph(outputs, self._passed)
        try:
            saved = SavedLayers(graph, self._tracker.layout)
            if self._hook.attached and not self._calls and saved.compiled_uses() == {True}:
                self._hook.compiled = True  # inside a function, which shows nowhere else
            if compiler_has_run() and any([events.inputs for events in self._subscribed.values()]):
                self._tell_saved_inputs(saved)
            self._tell("saved", saved)
        finally:
            graph.close()

    def _tell_saved_inputs(self, saved: SavedLayers) -> None:
        why = saved.graph.unread and saved.graph.unread[1]
        for layer, module, operation in saved.takers(eager_too=self._hook.compiled):
            if id(module) in self._calls or self._saved_uses[layer] >= _MOST_CALLS:
                continue
            try:
                if (found := saved.input_of(layer, module, operation)) is not None:
                    self._saved_uses[layer] += 1
                    self._tell_input(layer, module, *found)
            except Unreadable as error:
                why = str(error)
        if why:
            message = f"some compiled layers have no sparsity, and dead units only from gradients: {why}."
            self.guard.status.say_once("inputs", message, logging.INFO)

    def _tell_input(self, layer: str, module: nn.Module, fed: Tensor, trains: bool) -> None:
        if (axis := unit_axis(module, fed)) is not None:
            self._tell_without_grad("inputs", layer, fed, axis, trains)

    def _after_backward(self, layout: Layout, gradients: LocalGradients) -> None:
        def gradient_of(parameter: Tensor) -> Tensor | None:
            position = layout.positions.get(id(parameter))
            found = None if position is None else gradients.tensors[position]
            whole = found is not None and not hasattr(parameter, "placements") and is_whole(parameter)
            return found if whole and found.shape == parameter.shape else None  # type: ignore[union-attr]

        self._saw_backward = True
        self._tell("gradients", layout, gradient_of)
        self._tell("engine", layout, self._tracker.engine, gradients.sharding, self._tracker.readings)

    @no_grad_no_modes
    def end_step(self, layout: Layout, seconds: float | None, urgent: bool) -> tuple[Sequence[Pending], bool]:
        """End a step and prepare the next. Gives the step's figures, and whether a round began with it."""
        began = time.perf_counter()
        if self.listening and is_capturing():
            return (), False  # the sample goes on into the next step
        listening, full = self._subscribed, self._full and self.listening
        self._subscribed, self.listening = {}, False
        self._hook.unbroken = self._absences == FORWARD.absences or self._hook.compiled
        found = [one for signal in listening for one in self._guards[signal](signal.finish, layout) or ()]
        self._again = full and not (self._hook.unbroken or self._calls or self._again)
        listened = any([events.need_hook for events in listening.values()])
        if full and listened and self._saw_backward and self._hook.unbroken:
            self._say_if_blind(layout)
        apart = {guard for signal, guard in self._guards.items() if not signal.budgeted}
        self.cost = self.guard.seconds + time.perf_counter() - began - sum(guard.seconds for guard in apart)
        due = self.schedule.is_due(seconds, self.cost, on_device=self._copier.sent > 0)
        self.begin(layout, due or urgent or self._again, at_once=urgent)
        return found, full

    def _tell(self, event: str, *arguments: Any) -> None:
        for signal, events in self._subscribed.items():
            if (listener := getattr(events, event)) is not None:
                self._guards[signal](listener, *arguments)

    def _say_if_blind(self, layout: Layout) -> None:
        scripted = any(isinstance(root, torch.jit.ScriptModule) for root in layout.roots.values())
        # Once is not enough: the monitor may have been started between a forward and its backward.
        blind_before, self._blind = self._blind, not self._calls
        if self._blind and blind_before and not scripted and compiler_has_run():
            self._hook.compiled = True  # inside a compiled function, which only shows by our seeing nothing
        if self._hook.compiled or scripted:
            self._hook.detach()
        wanted = any([isinstance(signal, Activations) for signal in self._guards])
        if wanted and (scripted or (self._hook.compiled and not self._hook.tapped)):
            reason = "scripted" if scripted else "compiled"
            message = f"the figures of layers' outputs are absent, since hooks cannot see into {reason} code."
            self._health.guard("activations").status.unavailable(reason, message, logging.INFO)

    def _on_call(self, layer: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self.guard(self._follow_call, layer, module, inputs, output)

    def _follow_call(self, layer: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if is_transformed() or is_capturing() or (not self.schedule.steps and is_inferring_shapes()):
            return
        self._tell("calls", layer, module, output)
        if torch.is_grad_enabled() and self._counts(module):
            if (fed := measurable(inputs)) is not None:
                self._tell_input(layer, module, fed, fed.requires_grad)
            self._tell_without_grad("forward", layer, module, inputs, output)

    _tell_without_grad = no_grad_no_modes(_tell)

    def _counts(self, module: nn.Module) -> bool:
        """Whether a call is part of training, and not one that was already measured."""
        key = id(module)
        if self._calls[key] >= _MOST_CALLS:
            return False
        if current_backward() == -1:
            self._seen_forward.add(key)
        elif key in self._seen_forward:
            return False  # recomputed. Reentrant checkpointing has gradients on only when it recomputes.
        # A model may be trained in eval mode, so that mode means evaluation only beside training.
        self._saw_training |= module.training
        if not module.training and self._saw_training and not self._hook.any_root_training():
            return False
        if not self._calls:
            self._tracker.forward_begins()
        self._calls[key] += 1
        return True
