"""The training thread's side of the monitor: it ends each step, and queues it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradlens_otel.collectors import copier as copiers
from gradlens_otel.collectors.gradients.follower import GradientFollower
from gradlens_otel.collectors.gradients.reading import Part
from gradlens_otel.collectors.hooks.internals import has_peers, world_size
from gradlens_otel.collectors.model.soundness import Soundness
from gradlens_otel.collectors.names import NameLimit, shortened
from gradlens_otel.collectors.phases import Phases
from gradlens_otel.collectors.requests import LoopState
from gradlens_otel.collectors.signals.base import Surroundings
from gradlens_otel.collectors.signals.sampler import Sampler
from gradlens_otel.collectors.step import Command, Ended, Mark, Number, Rebaseline, Saved, Step
from gradlens_otel.collectors.survey import Survey
from gradlens_otel.collectors.tags import Tags
from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.records import Action, total_of

_MOST_COMPLAINTS = 100
_MOST_METRICS = 1000  # names in a run
_STEPS_WITHOUT_LOG = 200


class Collection:
    """Commands go through the same queue as steps, so that each comes after the steps logged before it."""

    def __init__(self, around: Surroundings, gradients: GradientFollower, sampler: Sampler) -> None:
        self.hand_over: Callable[[Step | Command], None] = lambda step: None
        self.protect: Callable[[Step], Sequence[Action]] | None = None
        self.gradients, self.sampler = gradients, sampler
        self.guard = around.health.guard("throughput")
        self.phases = Phases(self.guard)
        self.step = 0
        self.survey = Survey(around.hook, around.health.guard("setup"))
        self.devices: frozenset[int] = frozenset()
        self._hook, self._copier, self._requests = around.hook, around.copier, around.requests
        self._optimizers, self._health = around.optimizers, around.health
        self._spills = 0
        self._tags = Tags(self.guard)
        self._metrics = NameLimit("names in metrics=", _MOST_METRICS, self.guard)
        gradients.spill = self._spill

    def state(self) -> LoopState:
        """For any thread."""
        names, active, engine = self.gradients.layout.names, self.gradients.active, self.gradients.engine.name
        return LoopState(
            self.step, self.phases.position, self._hook.thread, self.devices, names, active, engine
        )

    def attach(self) -> None:
        self.gradients.attach()
        self.survey.attach()
        self.guard(self._find_devices, None)
        self.sampler.guard(self.sampler.begin, self.gradients.layout, full=True)

    def sample_next(self) -> None:
        """Begin at once what has just been asked for, so that the coming step has it."""
        if self.gradients.active and threading.get_ident() == self._hook.thread:
            self.sampler.guard(self.sampler.begin, self.gradients.layout)

    def detach(self) -> None:
        self.gradients.detach()
        self.survey.detach()
        self.sampler.stop()

    def release(self) -> None:
        """Let go of the model, so that a closed monitor keeps no memory alive."""
        self._hook.close()
        self.survey.release()
        self.gradients.release()

    def fall_silent(self) -> None:
        """Collect no more, and leave the hooks: a finalizer may come in the middle of a change to them."""
        self.gradients.active, self._hook.listener = False, None

    def rebaseline(self) -> None:
        self.hand_over(Rebaseline(self._copier.sent))

    def checkpoint(self, path: str, wall_time: float) -> None:
        path, weights = shortened(path, "checkpoints' paths", self.guard), self._weights()
        step = self.step + bool(self.gradients.parts)  # it is saved after an update that is not yet logged
        self.hand_over(Saved(step, path, time.monotonic(), wall_time, weights, self._copier.sent))

    def end(self, by_itself: bool) -> None:
        if self.phases.started or self.gradients.has_read:
            weights = self._weights()
            self.hand_over(
                Ended(by_itself and threading.get_ident() == self._hook.thread, weights, self._copier.sent)
            )

    def mark(self, tags: Mapping[str, object]) -> None:
        if self._tags.update(tags):
            self.hand_over(Mark(self._tags.live, self._copier.sent))

    def renumber(self, step: Any) -> None:
        try:
            if isinstance(step, Tensor) and not copiers.on_host(step):
                raise ValueError("reading it would wait for the device")
            self.step = int(step)
        except Exception as error:
            self._ignore("step", error)

    def log(self, loss: Any, metrics: object, samples: Any, tokens: Any) -> bool:
        """True if the user's callbacks should wait for this step's verdict."""
        gradients, requests, sampler = self.gradients, self._requests, self.sampler
        self._hook.thread = threading.get_ident()
        seconds = self.phases.step()
        parts = gradients.guard(gradients.finish) or ()
        step = Step(self.step, self.phases.position.since, parts, 0, time.time(), seconds)
        # The usual types are taken here, since a call costs more than they do.
        usual = type(loss) is Tensor and copiers.on_host(loss) and not loss.ndim and loss.is_floating_point()
        step.loss = value = loss.item() if usual else self._loss(loss, step)
        if (survey := self.survey).busy or survey.in_eval:
            step.setup = survey.guard(survey.turn, gradients.layout, loss, parts)
        step.loop = survey.evidence
        if samples is not None:
            step.samples = float(samples) if type(samples) is int else self._number("samples", samples)
        if tokens is not None:
            step.tokens = float(tokens) if type(tokens) is int else self._number("tokens", tokens)
        if metrics is not None:
            step.custom = self._named("metric", metrics)
        step.learning_rates = self._optimizers.rates
        if self.protect is not None:
            step.actions = self.protect(step)
        early = not gradients.has_read and not gradients.engine.patching and not gradients.guard.reason
        if early and getattr(loss, "requires_grad", False):
            message = "log() came before any backward(). Call it last, or steps show the gradients of the one before."
            self.guard.say_once("order", message)
        step.weights_before, gradients.weights_before = gradients.weights_before, None
        if urgent := requests.sample or (type(value) is float and not math.isfinite(value)):
            requests.sample, step.weights_after = False, self._weights()
        schedule, sampler.rows = sampler.schedule, step.samples if type(step.samples) is float else None
        if (
            sampler.busy
            or urgent
            or requests.probes
            or self._hook.attached
            or schedule.steps + 1 >= sampler.next_due
        ):
            step.sampled, step.new_round = sampler.guard(sampler.turn, gradients.layout, seconds, urgent) or (
                (),
                False,
            )
            if step.new_round:
                self._find_devices(loss)
        elif schedule.is_due(seconds, sampler.cost, self._copier.sent > 0):
            sampler.guard(sampler.begin, gradients.layout, True)
        step.ticket = self._copier.sent
        self.hand_over(step)
        return requests.incidents is not None and (urgent or bool(step.sampled) or self._passes_limits(step))

    def log_metrics(self, metrics: object) -> None:
        if custom := self._named("metric", metrics):
            self.hand_over(Step(self.step, time.monotonic(), (), self._copier.sent, custom=custom))

    def _loss(self, loss: object, step: Step) -> Number | None:
        if type(loss) is float or not isinstance(loss, Mapping):
            return self._number("loss", loss)
        step.losses = self._named("loss", loss)
        known = {name: value for name, value in step.losses.items() if isinstance(value, float)}
        return total_of(known) if known else None  # the worker adds those that are on a device

    def _passes_limits(self, step: Step) -> bool:
        limits = self._requests.limits
        if step.ticket:  # its figures are on a device
            return False
        if step.number not in limits.steps or (isinstance(step.loss, float) and step.loss > limits.loss):
            return True
        for part in step.gradient:
            reading = part.reading
            norms = reading.norms.pieces[0][1] / (1.0 if reading.scale is None else part.divisor())
            each = (
                limits.parameters
                if limits.parameters is not None and len(limits.parameters) == len(norms)
                else math.inf
            )
            if not reading.sharding.ranks and (
                norms.dot(norms) > limits.norm * limits.norm or (norms > each).any()
            ):
                return True
        return False

    def _named(self, what: str, metrics: object) -> dict[str, Number]:
        custom: dict[str, Number] = {}
        if not isinstance(metrics, Mapping):
            self._ignore("metrics", TypeError(f"it must be a dict, not {type(metrics).__name__}"))
            return custom
        for given, value in metrics.items():
            if (name := self._metrics.kept.get(given) or self._metrics.admit(given)) is not None:
                number = value if type(value) is float else self._number(f"{what} {name!r}", value)
                if number is not None:
                    custom[name] = number
        return custom

    def _number(self, name: str, value: object) -> Number | None:
        try:
            return value if value is None or type(value) is float else self._copier.number(value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            self._ignore(name, error)
            return None

    def _ignore(self, argument: str, error: Exception) -> None:
        pass_on_interrupt(error)
        self.guard.errors += 1
        if self.guard.errors <= _MOST_COMPLAINTS:
            self.guard.say_once(argument, f"log() ignores {argument}: {str(error)[:300]}")

    def _weights(self) -> Soundness | None:
        return self.gradients.check_weights() if threading.get_ident() == self._hook.thread else None

    def _find_devices(self, loss: object) -> None:
        """FSDP1 and DeepSpeed may keep all parameters on the host, and then only the loss shows the GPU."""
        devices = copiers.gpus_of(self.gradients.layout.leaves)
        if not devices and not self.devices and isinstance(loss, Tensor):
            devices = copiers.gpus_of([loss])
        self.devices = devices or self.devices  # a model may be on the host for a while
        if self.devices and has_peers() and world_size() > 1:
            waits = self._health.guard("stragglers")
            if self.gradients.engine.name == "ddp":
                waits.available()
            else:
                waits.unavailable("engine", "on GPUs, a straggler is found only under DDP.", logging.INFO)

    def _spill(self, parts: list[Part]) -> None:
        self._spills += not parts[0].discarded
        if self._spills == _STEPS_WITHOUT_LOG and not self.phases.started:
            message = (
                f"{self._spills} steps were made with no call of log(), so the loss and speed are unknown."
            )
            self.guard.say_once("unlogged", message)
        step = Step(self.step + 1, time.monotonic(), parts, self._copier.sent)
        step.weights_before, self.gradients.weights_before = self.gradients.weights_before, None
        self.hand_over(step)
