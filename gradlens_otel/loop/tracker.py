"""The one place that knows where the loop is."""

import sys
import time
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.guard import Health
from gradlens_otel.loop.engines import engine_for
from gradlens_otel.loop.engines.base import UNKNOWN, Engine, EngineEvents
from gradlens_otel.loop.engines.pieces import LocalGradients, Unavailable
from gradlens_otel.loop.engines.plain import Plain
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.loop.loaders import Loaders
from gradlens_otel.loop.timer import PartTimer
from gradlens_otel.tensors import is_present
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.copier import HostCopier, is_readable
from gradlens_otel.torch_access.hooks.backward import BackwardHooks
from gradlens_otel.torch_access.hooks.forward import ForwardHook
from gradlens_otel.torch_access.hooks.global_hooks import BEFORE_OPTIMIZER_STEP, OPTIMIZER_STEP
from gradlens_otel.torch_access.hooks.internals import (
    current_backward,
    dispatch_modes,
    has_peers,
    is_capturing,
    is_transformed,
    no_compile,
    no_grad_no_modes,
    uses_compiled_autograd,
)
from gradlens_otel.torch_access.hooks.patches import Patches
from gradlens_otel.torch_access.model.layout import Layout
from gradlens_otel.torch_access.model.optimizers import Optimizers

_SEARCHES = (10, 100)  # the backward passes at which an engine that is still unknown is looked for again
_MOST_UNREAD = 16  # updates in a row with no backward pass seen, after which that is said
_NO_BACKWARD = Unavailable(
    "no_backward",
    "the optimizer steps, but no backward() reaches the model's parameters. If you set .grad yourself, call "
    "read_gradients() after that",
)


class StepTracker(EngineEvents):
    """Finds the model's engine, and passes the loop's events on to the subscribers, in the order that they came.

    The engine tells it when gradients are ready, torch when an optimizer steps, and an integration the rest.
    """

    def __init__(
        self,
        roots: Mapping[str, nn.Module],
        optimizers: Sequence[Optimizer],
        copier: HostCopier,
        health: Health,
        thread: int,
    ) -> None:
        self.guard = health.guard("gradients")
        self.step = 0  # the last that was logged
        self.layout = Layout(roots)
        self.hook = ForwardHook(self.layout, thread)
        self._timing = health.guard("timing")
        self.timer = PartTimer(self.hook, self._timing, health.guard("throughput"), time.monotonic())
        self.phases, self.waits = self.timer.phases, self.timer.waits
        self.loaders = Loaders(self.timer, self.hook)
        self.optimizers = Optimizers(copier, optimizers)
        self.active = False  # the model is hooked
        self.has_read = False
        self.readings = 0  # times that gradients were ready
        self.backward = BackwardHooks(self.waits, self.guard)
        self.engine: Engine = Plain(self.layout, self.backward, self)
        self._subscribers: tuple[Subscriber, ...] = ()
        self._refused: Unavailable | None = None  # by an engine, for which read_gradients() is no remedy
        self._reduction_unknown = self._absent = False
        self._looked_again = False  # for an engine that was set up after watch()
        self._inside_backward = -1  # the backward pass during which an optimizer stepped
        self._passes = 0  # since the model was scanned
        self._updates_unread = 0  # since the last pass

    @property
    def awaits_backward(self) -> bool:
        """No pass has been seen yet, though one would have been."""
        return not (self.has_read or self.engine.patching or self._absent)

    def loss_scale(self) -> tuple[Tensor | float, int] | None:
        return None if self._refused else self.engine.loss_scale()

    def subscribe(self, subscriber: Subscriber) -> None:
        self._subscribers += (subscriber,)
        if type(subscriber).backward_begins is not Subscriber.backward_begins:
            self.timer.subscribers += (subscriber,)

    def intercept(self, wanted: bool) -> None:
        """Whether `before_update` is emitted. That takes a further hook, which only protection needs."""
        (BEFORE_OPTIMIZER_STEP.add if wanted else BEFORE_OPTIMIZER_STEP.remove)(self._before_update)

    def attach(self) -> None:
        self.active = True
        self.guard(self._scan)
        OPTIMIZER_STEP.add(self._after_update)
        self._timing(self.timer.attach)
        self._timing(self.loaders.attach)

    def detach(self) -> None:
        """Take the hooks off the model. Optimizers are still heard of, until `close`."""
        self.active = False
        self.engine.detach()
        self.loaders.detach()
        self.timer.detach()

    def use_devices(self, devices: frozenset[int], elsewhere: bool) -> None:
        """Go by the first GPU's clock. `elsewhere` is true if some device works apart from the host."""
        stopwatch, had_one = self.timer.stopwatch, self.timer.stopwatch.device is not None
        stopwatch.splits = len(devices) == 1 or not (devices or elsewhere)
        if devices:
            self._timing(stopwatch.use_device, min(devices))
            if not had_one:
                self._follow_waits()

    def fall_silent(self) -> None:
        """Follow no more, and leave the hooks: a finalizer may come in the middle of a change to them."""
        self.active, self.timer.active, self.hook.listener = False, False, None

    def release(self) -> None:
        """Let go of the model, so that it keeps no memory alive."""
        self.hook.close()
        self.layout.release()
        name, self.engine = self.engine.name, Plain(self.layout, self.backward, self)
        self.engine.name = name

    def close(self) -> None:
        OPTIMIZER_STEP.remove(self._after_update)
        self._subscribers = self.timer.subscribers = ()
        self.release()

    def batch_arrived(self, batch: object) -> None:
        for one in self._subscribers:
            one.batch_arrived(batch)

    def forward_begins(self) -> None:
        """Wrapping or loading a model after `watch` may have replaced the parameters that were hooked."""
        if not (self.has_read or self.engine.patching):
            changed = (has_peers() and not self._looked_again) or not self.layout.is_current()
            if changed and Layout(self.layout.roots).is_hookable():
                self._looked_again = True
                self.guard(self._scan)
        for one in self._subscribers:
            one.forward_begins()

    def losses_arrived(self, losses: Sequence[Tensor]) -> None:
        for one in self._subscribers:
            one.losses_arrived(losses)

    def gradients_ready(self, order: list[int], by_hand: bool = False, shielded: bool = False) -> None:
        """Call it behind `guard`. `order` is that in which backward reached the parameters, if it is known."""
        if not self.active:
            return None
        if not shielded and (torch.is_grad_enabled() or dispatch_modes()):
            return None if is_transformed() else no_grad_no_modes(self.gradients_ready)(order, by_hand, True)
        if by_hand and self.backward.thin:
            self.backward.missed()  # this reading makes up for it
        self.has_read, self._updates_unread = True, 0
        if not self.layout.seems_current(len(order)):
            self._scan()
            order = []
        self._passes += 1
        search = self._passes == 1 or (self._passes in _SEARCHES and self._reduction_unknown)
        if search and not self.engine.patching:
            self._choose_engine()  # the model may have been wrapped since it was scanned
        gradients = self._refused or self.engine.gradients(by_hand)
        if type(gradients) is LocalGradients:
            first = next(filter(is_present, gradients.tensors), None)
            if first is None or not copiers.on_host(first) or self._inside_backward != -1:
                gradients = self._unreadable(first) or gradients
        if type(gradients) is not LocalGradients:
            return self._no_gradients(gradients)  # type: ignore[arg-type]
        self.readings += 1
        self._reduction_unknown = gradients.sharding is UNKNOWN
        self._absent = gradients.sharding.unknown_reason is not None
        order = order or list(range(len(self.layout.parameters)))[::-1]
        for one in self._subscribers:
            if one.listening:
                one.gradients_ready(gradients, order)
        return None

    def follow_backward(self, patches: Patches, owner: Any, name: str) -> None:
        self.timer.follow_backward(patches, owner, name)

    def engine_steps(self, update: Any) -> None:
        self.timer.begin_update(update)

    def engine_stepped(self, update: Any, applied: bool) -> None:
        """`update` stands for an optimizer that holds the model's own parameters."""
        self.timer.end_update(update)
        if applied:
            self._after_update(update)
        for one in self._subscribers:
            one.after_engine_step()

    def notice_missed_pass(self) -> None:
        """Call before using the last gradients. A pass that ended unnoticed has made them out of date."""
        if self.backward.fired and self.backward.thin and self.backward.missed():
            self._no_gradients(None)

    def step_had_no_gradient(self) -> None:
        """The hooks may be on parameters that are no longer used."""
        if self._absent:
            return
        unseen = self._updates_unread == 1 and not self.has_read and has_peers()  # it may have been wrapped
        if unseen or not self.layout.is_current() or uses_compiled_autograd():
            self._scan()
        elif self._updates_unread > _MOST_UNREAD:
            self._scan()  # swap_tensors, for one, drops hooks and keeps the objects
            self._no_gradients(_NO_BACKWARD)

    def _scan(self) -> None:
        """Scan the model and hook its parameters: at the start, and whenever they have been replaced."""
        self.engine.detach()
        self.layout, self._passes = Layout(self.layout.roots), 0
        self.hook.follow(self.layout)
        self._choose_engine()

    def _choose_engine(self) -> None:
        engine = engine_for(self.layout, self.backward, self)
        self.engine.patches.undo()  # the hooks are shared
        self.engine, self._refused = engine, None
        if (trouble := engine.attach()) is not None:
            engine.detach()
            self._no_gradients(trouble)
            self._refused = None if trouble.by_hand else trouble
        self._follow_waits()

    def _follow_waits(self) -> None:
        if self.waits.clock is not None and self.active:
            for module, place in self.engine.waits_in:
                *path, name = place.split(".")
                owner = reduce(lambda found, part: getattr(found, part, None), path, sys.modules.get(module))
                if hasattr(owner, name):
                    self.engine.patches.function(owner, name, self.waits.around)

    def _unreadable(self, first: Tensor | None) -> Unavailable | None:
        if self._inside_backward != -1 and self._inside_backward == current_backward():
            return Unavailable("optimizer_in_backward", "the optimizer steps inside backward()")
        if first is None:
            return Unavailable("no_gradients", "no parameter has a .grad at the end of backward()")
        if copiers.on_host(first):
            return None
        if is_capturing():
            return Unavailable("cuda_graph", "backward() is in a CUDA graph; call read_gradients()")
        if is_readable(first):
            return None
        return Unavailable("device", f"tensors on {first.device} cannot be read")

    def _no_gradients(self, why: Unavailable | None) -> None:
        self._absent |= why is not None
        for one in self._subscribers:
            one.gradients_ready(why, [])

    @no_compile
    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        for one in self._subscribers:
            args, kwargs = one.before_update(optimizer, args, kwargs) or (args, kwargs)
        return args, kwargs

    @no_compile
    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        self.timer.end_update(optimizer)
        counts = self.active and not self.engine.stepping and not (dispatch_modes() and is_transformed())
        trained = self.guard(self.optimizers.stepped, optimizer, self.layout) if counts else None
        if trained is not None:
            self._updates_unread += not self.backward.resting
            self.hook.last_update = time.monotonic()
            if self.backward.fired and not self.backward.resting:
                self.guard(self.notice_missed_pass)
            if (task := current_backward()) != -1:
                self._inside_backward = task
                self._no_gradients(None)
        for one in self._subscribers:
            if one.listening:
                one.after_update(optimizer, trained)
