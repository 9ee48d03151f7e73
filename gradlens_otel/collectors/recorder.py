"""The training thread's side of the monitor: it ends each step, and queues it."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from gradlens_otel.collectors.finite_check import FiniteCheck
from gradlens_otel.collectors.gradients.collector import GradientCollector
from gradlens_otel.collectors.requests import LoopState
from gradlens_otel.collectors.setup_inspector import SetupInspector
from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.collectors.signals.sampler import Sampler
from gradlens_otel.collectors.step import (
    Checked,
    Command,
    Ended,
    Number,
    Rebaseline,
    Revised,
    Saved,
    Step,
    Tagged,
)
from gradlens_otel.collectors.tags import Tags
from gradlens_otel.detectors.training_kind import classify
from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.loop.names import NameLimit, shortened
from gradlens_otel.notes import Counters
from gradlens_otel.records import Action, Holds, total_of
from gradlens_otel.torch_access import copier as copiers

_MOST_COMPLAINTS = 100
_MOST_METRICS = 1000  # names in a run


class StepRecorder:
    """Commands go through the same queue as steps, so that each comes after the steps logged before it."""

    def __init__(
        self,
        context: CollectorContext,
        gradients: GradientCollector,
        sampler: Sampler,
        inspector: SetupInspector,
        protect: Callable[[Step], Sequence[Action]] | None,
        hand_over: Callable[[Step | Command], None],
        counters: Counters,
    ) -> None:
        self.counters = counters
        self.gradients, self.sampler, self.inspector = gradients, sampler, inspector
        self.guard = context.health.guard("throughput")
        self.devices: frozenset[int] = frozenset()
        self.positions: int | None = None  # of the coming step's tokens and padding, by an integration
        self._protect, self._hand_over = protect, hand_over
        self._tracker = tracker = context.tracker
        self._hook, self._phases, self._timer = tracker.hook, tracker.phases, tracker.timer
        self._copier, self._requests, self._training = (
            context.copier,
            context.requests,
            context.settings.training,
        )
        self._tags = Tags(self.guard)
        self._metrics = NameLimit("names in metrics=", _MOST_METRICS, self.guard)

    def state(self) -> LoopState:
        """For any thread."""
        tracker = self._tracker
        where = (tracker.step, self._phases.position, self._hook.thread)
        what = (tracker.layout.names, tracker.active, tracker.engine.name)
        return LoopState(*where, self.devices, *what, tracker.loaders.latest, self._timer.rolls_out)

    def poll(self) -> bool:
        """For a thread that waits for the worker. True if it trains, and the device has times to come."""
        return threading.get_ident() == self._hook.thread and self._timer.stopwatch.poll()

    def attach(self) -> None:
        self.inspector.attach()
        self.guard(self._find_devices, None)
        self.sampler.guard(self.sampler.begin, self._tracker.layout, full=True)

    def sample_next(self) -> None:
        """Begin at once what has just been asked for, so that the coming step has it."""
        if self._tracker.active and threading.get_ident() == self._hook.thread:
            self.gradients.schedule.rest(False)
            self.sampler.guard(self.sampler.begin, self._tracker.layout)

    def detach(self) -> None:
        self.gradients.stop()
        self.inspector.detach()
        self.sampler.stop()

    def release(self) -> None:
        self.inspector.release()
        self.gradients.release()

    def rebaseline(self) -> None:
        self._hand_over(Rebaseline(self._copier.sent))

    @property
    def step_of_weights(self) -> int:
        """A loop may save after an update that it has not yet logged."""
        return self._tracker.step + bool(self.gradients.parts or self.gradients.updated)

    def checkpoint(self, path: str, wall_time: float) -> None:
        self.gradients.schedule.rest(False)  # the next backward pass shows that the save is over
        path, weights = shortened(path, "checkpoints' paths", self.guard), self._weights()
        self._hand_over(
            Saved(self.step_of_weights, path, time.monotonic(), wall_time, weights, self._copier.sent)
        )

    def revise(self, wall_time: float, path: str, holds: Holds, written: bool) -> None:
        self._hand_over(Revised(wall_time, shortened(path, "checkpoints' paths", self.guard), holds, written))

    def check_weights(self) -> None:
        self._hand_over(Checked(self._weights(), self._copier.sent))

    def end(self, by_itself: bool) -> None:
        if self._phases.started or self._tracker.has_read:
            weights = self._weights()
            self._hand_over(
                Ended(by_itself and threading.get_ident() == self._hook.thread, weights, self._copier.sent)
            )

    def mark(self, tags: Mapping[str, object]) -> None:
        if self._tags.update(tags):
            self._hand_over(Tagged(self._tags.live, self._copier.sent))

    def renumber(self, step: Any) -> None:
        try:
            if isinstance(step, Tensor) and not copiers.on_host(step):
                raise ValueError("reading it would wait for the device")
            self._tracker.step = int(step)
        except Exception as error:
            self._ignore("step", error)

    def log(self, loss: Any, metrics: object, samples: Any, tokens: Any) -> bool:
        """True if the user's callbacks should wait for this step's verdict."""
        tracker, gradients, requests, sampler = self._tracker, self.gradients, self._requests, self.sampler
        self._hook.thread = threading.get_ident()
        times, pauses = self._timer.end_step(), self._timer.pauses
        seconds = None if times is None else self._timer.stopwatch.step_seconds
        unread = gradients.schedule.resting
        parts = gradients.finish() if unread else gradients.guard(gradients.finish) or ()
        step = Step(tracker.step, self._phases.progress, parts, 0, time.time(), times, None, self.positions)
        step.unread = unread
        if pauses.recompiles is not None:
            step.recompiles, pauses.recompiles = pauses.recompiles, None
        self.counters.step = tracker.step
        # The usual types are taken here, since a call costs more than they do.
        usual = type(loss) is Tensor and copiers.on_host(loss) and not loss.ndim and loss.is_floating_point()
        step.loss = value = loss.item() if usual else self._loss(loss, step)
        if (inspector := self.inspector).busy or (
            (module := inspector.module()) is not None and not module.training
        ):
            step.setup = inspector.guard(inspector.inspect, tracker.layout, loss, parts)
            self._timer.rolls_out = classify(self._training, inspector.evidence, None) == "reinforcement"
        step.loop = inspector.evidence
        if samples is not None:
            step.samples = float(samples) if type(samples) is int else self._number("samples", samples)
        if tokens is not None:
            step.tokens = float(tokens) if type(tokens) is int else self._number("tokens", tokens)
        if metrics is not None:
            step.custom = self._named("metric", metrics)
        step.learning_rates = tracker.optimizers.rates
        if self._protect is not None:
            step.actions = self._protect(step)
        early = not tracker.has_read and tracker.awaits_backward
        if early and getattr(loss, "requires_grad", False):
            message = "log() came before any backward(). Call it last, or steps show the gradients of the one before."
            self.guard.status.say_once("order", message)
        step.weights_before, gradients.weights_before = gradients.weights_before, None
        if urgent := requests.sample or (type(value) is float and not math.isfinite(value)):
            requests.sample, step.weights_after = False, self._weights()
        schedule, sampler.rows = sampler.schedule, step.samples if type(step.samples) is float else None
        if (
            sampler.listening
            or urgent
            or requests.probes
            or self._hook.attached
            or schedule.steps + 1 >= sampler.next_due
        ):
            sampled = sampler.guard(sampler.end_step, tracker.layout, seconds, urgent)
            step.sampled, step.new_round = sampled or ((), False)
            if step.new_round:
                self._find_devices(loss)
        elif schedule.is_due(seconds, sampler.cost, self._copier.sent > 0):
            sampler.guard(sampler.begin, tracker.layout, True)
        if unread or gradients.schedule.every > 1:
            gradients.schedule.plan(urgent or sampler.listening or inspector.busy)
        step.ticket = self._copier.sent
        self._hand_over(step)
        return requests.incidents is not None and (urgent or not step.ticket)

    def log_metrics(self, metrics: object) -> None:
        if custom := self._named("metric", metrics):
            self._hand_over(Step(self._tracker.step, time.monotonic(), (), self._copier.sent, custom=custom))

    def _loss(self, loss: object, step: Step) -> Number | None:
        if type(loss) is float or not isinstance(loss, Mapping):
            return self._number("loss", loss)
        step.losses = self._named("loss", loss)
        known = {name: value for name, value in step.losses.items() if isinstance(value, float)}
        return total_of(known) if known else None  # the worker adds those that are on a device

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
            self.guard.status.say_once(argument, f"log() ignores {argument}: {str(error)[:300]}")

    def _weights(self) -> FiniteCheck | None:
        return self.gradients.check_weights() if threading.get_ident() == self._hook.thread else None

    def _find_devices(self, loss: object) -> None:
        """FSDP1 and DeepSpeed may keep all parameters on the host, and then only the loss shows the GPU."""
        devices = copiers.gpus_of(self._tracker.layout.leaves)
        if not devices and not self.devices and isinstance(loss, Tensor):
            devices = copiers.gpus_of([loss])
        self.devices = devices or self.devices  # a model may be on the host for a while
        leaves = self._tracker.layout.leaves
        self._tracker.use_devices(self.devices, elsewhere=bool(leaves) and not copiers.on_host(leaves[0]))
