"""The training thread's side of the monitor: hooks in, one `Step` out for each `log()`."""

import math
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.collectors import copier as copiers
from gradlens_otel.collectors.copier import HostCopier
from gradlens_otel.collectors.engines.waits import Waits
from gradlens_otel.collectors.gradients.clipping import Measured
from gradlens_otel.collectors.gradients.reading import Gradients, Part, Reading
from gradlens_otel.collectors.gradients.shared_read import SharedClipRead
from gradlens_otel.collectors.hooks.backward import BackwardHooks
from gradlens_otel.collectors.hooks.forward import ForwardHook
from gradlens_otel.collectors.hooks.global_hooks import OPTIMIZER_STEP
from gradlens_otel.collectors.hooks.internals import (
    can_follow_backward,
    dispatch_modes,
    is_transformed,
    untraced,
)
from gradlens_otel.collectors.model.layout import Layout
from gradlens_otel.collectors.model.optimizers import Optimizers
from gradlens_otel.collectors.model.scaler import ScalerFinder
from gradlens_otel.collectors.model.soundness import check_weights
from gradlens_otel.collectors.names import NameLimit, shortened
from gradlens_otel.collectors.phases import Phases
from gradlens_otel.collectors.signals.probes import Probes
from gradlens_otel.collectors.signals.sampling import Sampler
from gradlens_otel.collectors.signals.weights import WeightNorms
from gradlens_otel.collectors.step import Number, Step
from gradlens_otel.collectors.system.liveness import Liveness
from gradlens_otel.collectors.tags import Tags
from gradlens_otel.guard import Health
from gradlens_otel.interrupts import pass_on_interrupt

_MOST_COMPLAINTS = 100
_MOST_METRICS = 1000  # names in a run
_STEPS_WITHOUT_LOG = 200


class Collection:
    """Owns the hooks and the collectors. Only `Step`s and the immutable `phases.position` leave it."""

    def __init__(
        self, roots: Mapping[str, nn.Module], every: int | None, scaler: object, health: Health
    ) -> None:
        self.hand_over: Callable[[Step], None] = lambda step: None
        self.copier = HostCopier()
        self._values_guard = health.guard("throughput")
        self.phases = Phases(self._values_guard)
        self.waits = Waits()
        self.layout = Layout(roots)
        self.thread = threading.get_ident()
        self.step = 0
        self.active = False
        self.suspect = False  # of NaN. On a device the worker is the first to know, and sets it
        self.devices: frozenset[int] = frozenset()
        self._guard = health.guard("gradients")
        self._weights_guard = health.guard("weights")
        self._sampling_guard = health.guard("sampling")
        self._backward = BackwardHooks(self._after_backward, self._before_reduction, self._guard)
        self._optimizers = Optimizers(self.copier)
        finder = ScalerFinder(scaler, self.copier, self.thread)
        self._gradients = Gradients(self.copier, finder, self._guard, self._spill)
        self._sharing = SharedClipRead(self._gradients, self.copier)
        hook = ForwardHook(self.layout, lambda: self.thread)
        self._sampler = Sampler(hook, every, self.copier, self._optimizers, health)
        self.probes = Probes(hook, self.copier, finder, health)
        self.flops = self._sampler.flops
        self.liveness = Liveness(self.phases, hook)
        self._weights_before: WeightNorms | None = None
        self._has_read = False
        self._spills = 0
        self._tags = Tags(self._values_guard)
        self._metrics = NameLimit("names in metrics=", _MOST_METRICS, self._values_guard)
        self._sampler.on_first_call = self._before_first_backward
        self._steps_unread = 0  # optimizer steps since the last reading

    def attach(self) -> None:
        self.active = True
        self._guard(self._follow_model)
        self._sampling_guard(self._find_devices, None)
        OPTIMIZER_STEP.add(self._after_optimizer)
        self._sampling_guard(self._sampler.begin, full=True)
        self.prepare_probes()

    def prepare_probes(self) -> None:
        if self.active:
            self._sampling_guard(self.probes.prepare, self.layout, self.thread)

    def detach(self) -> None:
        self.active = False
        self._backward.detach()
        OPTIMIZER_STEP.remove(self._after_optimizer)
        self._sampler.stop()
        self.probes.stop()
        self._guard(self._read_unclipped)
        self._guard(self._gradients.finish)
        self._gradients.clearing.stop()

    def release(self) -> None:
        """Let go of the model, so that a closed monitor keeps no memory alive."""
        self._sampler.hook.close()
        self.layout.release()
        self._gradients.release()

    def fall_silent(self) -> None:
        """Collect no more, and leave the hooks: a finalizer may come in the middle of a change to them."""
        self.active = False
        self._sampler.hook.listener = None
        self.probes.fall_silent()

    def read_gradients(self) -> None:
        if self._backward.thin:
            self._guard(self._backward.missed)  # this reading makes up for it
        self._after_backward([], by_hand=True)

    def measure_for_clipping(self) -> Measured | None:
        return self._guard(self._measure_for_clipping) if self.active else None

    def rebaseline(self) -> None:
        """It goes through the queue, so that it comes after the steps logged before it."""
        self.hand_over(Step(self.step, time.monotonic(), [], ticket=self.copier.sent, rebaseline=True))

    def checkpoint(self, path: str, wall_time: float) -> None:
        path = shortened(path, "checkpoints' paths", self._values_guard)
        self._check_weights(Step(self.step, time.monotonic(), [], wall_time=wall_time, checkpoint=path))

    def check_last_weights(self) -> None:
        if self.phases.started or self._has_read:
            self._check_weights(Step(self.step, time.monotonic(), [], last=True))

    def _check_weights(self, step: Step) -> None:
        if threading.get_ident() == self.thread:
            step.soundness = self._weights_guard(check_weights, self.layout, self.copier)
        step.ticket = self.copier.sent
        self.hand_over(step)

    def mark(self, tags: Mapping[str, object]) -> None:
        if self._tags.update(tags):
            self.hand_over(
                Step(self.step, time.monotonic(), [], ticket=self.copier.sent, tags=self._tags.live)
            )

    def advance(self, step: Any) -> None:
        self.step += 1
        if step is not None:
            try:
                if isinstance(step, Tensor) and not copiers.on_host(step):
                    raise ValueError("reading it would wait for the device")
                self.step = int(step)
            except Exception as error:
                pass_on_interrupt(error)
                self._ignore("step", error)

    def log(self, loss: object, metrics: object, samples: object, tokens: object) -> None:
        self.thread = threading.get_ident()
        seconds = self.phases.step()
        gradient = self._guard(self._finish_gradient) or []
        step = Step(self.step, self.phases.position.since, gradient, True, 0, time.time(), seconds)
        self._values_guard(self._note_values, step, loss, metrics, samples, tokens)
        step.weights_before, self._weights_before = self._weights_before, None
        urgent = self.suspect
        if urgent or (isinstance(step.loss, float) and not math.isfinite(step.loss)):
            self.suspect, urgent = False, True
            step.weights_after = self._weights_guard(self._sampler.weights.norms, self.layout)
        rows = step.samples if isinstance(step.samples, float) else None
        step.sampled = self._sampling_guard(self._sampler.finish, self.layout, seconds, rows, urgent)
        if step.sampled is not None:
            self._sampling_guard(self._find_devices, loss)
        if self.probes.wanted:
            step.probed = self._sampling_guard(self.probes.finish, self.layout)
        step.ticket = self.copier.sent
        self.hand_over(step)

    def _note_values(
        self, step: Step, loss: object, metrics: object, samples: object, tokens: object
    ) -> None:
        step.loss = self._number("loss", loss)
        if not self._has_read and getattr(loss, "requires_grad", False) and not self._guard.reason:
            message = "log() came before any backward(). Call it last, or steps show the gradients of the one before."
            self._values_guard.say_once("order", message)
        if samples is not None:
            step.samples = self._number("samples", samples)
        if tokens is not None:
            step.tokens = self._number("tokens", tokens)
        step.learning_rates = self._optimizers.learning_rates()
        if metrics is None:
            return
        if isinstance(metrics, Mapping):
            for given, value in metrics.items():
                name = self._metrics.kept.get(given) or self._metrics.admit(given)
                if name is not None and (number := self._number(f"metric {name!r}", value)) is not None:
                    step.custom[name] = number
        else:
            self._ignore("metrics", f"it must be a dict, not {type(metrics).__name__}")

    def _number(self, name: str, value: object) -> Number | None:
        try:
            return None if value is None else self.copier.number(value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            pass_on_interrupt(error)
            self._ignore(name, error)
            return None

    def _ignore(self, argument: str, why: object) -> None:
        self._values_guard.errors += 1
        if self._values_guard.errors <= _MOST_COMPLAINTS:
            self._values_guard.say_once(argument, f"log() ignores {argument}: {str(why)[:300]}")

    def _follow_model(self) -> None:
        """Scan the model and hook its parameters: at the start, and whenever they have been replaced."""
        self.layout = Layout(self.layout.roots)
        self._sampler.hook.follow(self.layout)
        if wrapper := self.layout.opaque:
            self._backward.detach()
            message = f"gradient figures are absent: {wrapper} keeps gradients in buffers of its own."
            self._guard.unavailable(wrapper.lower(), message)
        elif not can_follow_backward():
            self._cannot_hook("torch_version", "this version of torch does not show the end of backward()")
        elif _uses_compiled_autograd():
            self._cannot_hook("compiled_autograd", "compiled autograd runs no callbacks")
        else:
            self._backward.attach(self.layout.parameters)

    def _find_devices(self, loss: object) -> None:
        """FSDP1 and DeepSpeed may keep all parameters on the host, and then only the loss shows the GPU."""
        devices = copiers.gpus_of(self.layout.parameters)
        if not devices and self.layout.opaque and isinstance(loss, Tensor):
            devices = copiers.gpus_of([loss])
        self.devices = devices or self.devices  # a model may be on the host for a while

    def _cannot_hook(self, reason: str, why: str) -> None:
        self._backward.detach()
        self._guard.unavailable(
            reason, f"gradient figures are absent: {why}. Call read_gradients() after it."
        )

    def _before_reduction(self) -> None:
        self.waits.begin_reduction(self.layout.parameters[0].is_cuda, self._gradients.spreads.under_ddp)

    def _before_first_backward(self) -> None:
        """Wrapping or loading a model after `watch` may have replaced the parameters that were hooked."""
        if not self._has_read and not self.layout.is_current() and Layout(self.layout.roots).is_hookable():
            self._guard(self._follow_model)

    def _after_backward(self, fired: list[int], by_hand: bool = False) -> None:
        if dispatch_modes() and is_transformed():
            return
        if self.active and self._guard(self._read, fired, by_hand) and self._sampler.busy:
            self._sampling_guard(self._sampler.after_backward, self.layout)
        if self.probes.wanted and self.active:
            self._sampling_guard(self.probes.after_backward, self.layout)

    def _read(self, fired: list[int], by_hand: bool) -> bool:
        self._has_read = True
        self.waits.end_reduction()
        if not self.layout.seems_current(len(fired)):
            self._follow_model()
            fired = []
        if self.layout.opaque:
            return False
        self._steps_unread = 0
        fired = fired or list(range(len(self.layout.parameters)))[::-1]
        if self._sharing.puts_off(self.layout, fired, by_hand):
            return True
        return self._note_reading(self._gradients.read(self.layout, fired, by_hand))

    def _measure_for_clipping(self) -> Measured | None:
        put_off = self._sharing.owed is not None
        measured = self._sharing.measure(self.layout)
        if put_off:
            self._note_reading(self._gradients.pending)
        return measured

    def _read_unclipped(self) -> None:
        """Settle what was left unread, before the reading is used."""
        if self._backward.thin and self._backward.missed():
            self._sharing.owed = None
            self._gradients.forget()
        if self._sharing.awaiting and (owed := self._sharing.unclipped(self.layout)) is not None:
            self._note_reading(self._gradients.read(self.layout, owed, by_hand=False))

    def _note_reading(self, reading: Reading | None) -> bool:
        if reading is None:
            return False
        if reading.norms.known_nonfinite:
            # The update is about to spread NaN to every weight, and with it the evidence.
            self._weights_before = self._weights_guard(self._sampler.weights.norms, self.layout)
            self.suspect = True
        elif reading.weights is not None:
            self._weights_before = reading.weights
        return True

    @untraced
    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if self.active and not (dispatch_modes() and is_transformed()):
            self._guard(self._note_optimizer, optimizer)

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        if (share := self._optimizers.stepped(optimizer, self.layout)) is not None:
            self._steps_unread += 1
            self._read_unclipped()
            self._gradients.stepped(optimizer, share)
            self._sampler.after_optimizer(share)

    def _finish_gradient(self) -> list[Part]:
        self._read_unclipped()
        parts = self._gradients.finish()
        if parts and (doubt := parts[-1].reading.spread.doubt):
            self._guard.unavailable(doubt[0], f"gradient figures are absent: {doubt[1]}.")
        if not parts and not self._guard.reason:
            if not self.layout.is_current() or _uses_compiled_autograd():
                self._follow_model()
            elif self._steps_unread > 16:
                self._follow_model()  # swap_tensors, for one, drops hooks and keeps the objects
                self._guard.unavailable(
                    "no_backward",
                    "gradient figures are absent: the optimizer steps, but no backward() reaches the model's "
                    "parameters. If you set .grad yourself, call read_gradients() after that.",
                )
        return parts

    def _spill(self, parts: list[Part]) -> None:
        self._spills += 1
        if self._spills == _STEPS_WITHOUT_LOG and not self.phases.started:
            message = (
                f"{self._spills} steps were made with no call of log(), so the loss and speed are unknown."
            )
            self._values_guard.say_once("unlogged", message)
        step = Step(self.step + 1, time.monotonic(), parts, ticket=self.copier.sent)
        step.weights_before, self._weights_before = self._weights_before, None
        self.hand_over(step)


def _uses_compiled_autograd() -> bool:
    config, module = (
        sys.modules.get("torch._dynamo.config"),
        sys.modules.get("torch._dynamo.compiled_autograd"),
    )
    return bool(
        getattr(config, "compiled_autograd", False) or getattr(module, "compiled_autograd_enabled", False)
    )
