"""Comes between the gradient and the update, and looks at each step as it ends."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.collectors.gradients.collector import GradientCollector
from gradlens_otel.collectors.gradients.reading import AppliedGradient
from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.collectors.step import Step
from gradlens_otel.config import SettingError
from gradlens_otel.detectors.training_kind import classify
from gradlens_otel.guard import logger
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.protection import ranks
from gradlens_otel.protection.outliers import Outliers
from gradlens_otel.protection.rollback import Rollback
from gradlens_otel.protection.snapshots import Buffers, TrainingSnapshot, bytes_needed
from gradlens_otel.records import Action, LoopEvidence, Sample
from gradlens_otel.torch_access.copier import settle
from gradlens_otel.torch_access.hooks.internals import is_capturing, is_transformed
from gradlens_otel.torch_access.model.optimizers import parameters_of


class Protector(Subscriber):
    """With several ranks, it enters one small collective at each optimizer's step, and for rollback one at `log()`."""

    def __init__(self, context: CollectorContext, gradients: GradientCollector) -> None:
        settings = context.settings
        self._gradients, self._copier, self._tracker = gradients, context.copier, context.tracker
        self._guard = context.health.guard("protection")
        self._rollback = Rollback(settings.training) if settings.protect == "rollback" else None
        self._given = settings.training
        self._loose = self._given not in (None, "supervised")
        free = psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        megabytes = settings.protect_megabytes
        self._cap = free / 2 if megabytes is None else min(free, megabytes * 1e6)
        self._optimizers: WeakKeyDictionary[Optimizer, Outliers] = WeakKeyDictionary()
        self._buffers = Buffers()
        self._actions: list[Action] = []
        self._hidden: list[tuple[Tensor, Tensor]] = []  # gradients, while the optimizer must not see them
        self._stepping: Optimizer | None = None
        self._norm: float | None = None
        self._snapshot_seconds = 0.0
        self._active = self._failed = self._planned = False

    def check(self) -> None:
        """Raises if what was asked for cannot be promised. Call it once the engine is known."""
        if why := self._why_not():
            raise SettingError(f"protect cannot be used: {why}.")
        # A model that is still to be sharded is measured at its first snapshot.
        if self._rollback is not None and (ranks.count() == 1 or self._tracker.engine.name != "plain"):
            self._check_room()

    def attach(self) -> None:
        self._active = True
        self._guard(self._buffers.keep, self._tracker.layout)
        self._tracker.intercept(True)

    def detach(self) -> None:
        self._active, self._buffers = False, Buffers()
        self._tracker.intercept(False)

    def release(self) -> None:
        if self._rollback is not None:
            self._rollback.give_up()

    def rebaseline(self) -> None:
        """It takes effect at the next update, when the other ranks hear of it."""
        self._planned = True

    def end_step(self, step: Step) -> Sequence[Action]:
        if self._active and (why := self._why_not()):
            self._guard.status.unavailable("engine", f"protect is off, since {why}.")
            self.detach()
        if not self._active:
            return ()
        self._loose = classify(self._given, step.loop or LoopEvidence(), None) != "supervised"
        loss, norm, self._norm, self._stepping = self._guard(self._loss_of, step), self._norm, None, None
        if norm is None and loss is not None and not math.isfinite(loss):
            # A scaler skipped it, but not its forward.
            self._guard(self._buffers.restore)
        if (rollback := self._rollback) is not None and not rollback.given_up:
            self._judge(rollback, step, loss, norm)
        self._guard(self._buffers.keep, self._tracker.layout)
        actions, self._actions = self._actions, []
        return actions

    def _why_not(self) -> str | None:
        if not (engine := self._tracker.engine).can_skip:
            return f"under {engine.name}, the ranks cannot be made to skip the same updates"
        return None

    def _check_room(self) -> None:
        if (needed := 2 * bytes_needed(self._tracker.layout, list(self._optimizers))) > self._cap:
            raise SettingError(
                f'protect="rollback" needs {needed / 1e6:,.0f} MB of host memory for two snapshots, and may use '
                f'{self._cap / 1e6:,.0f} MB. Raise protect_megabytes if there is room, or use protect="skip".'
            )

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        tracker = self._tracker
        if not tracker.active or threading.get_ident() != tracker.hook.thread or optimizer is self._stepping:
            return None
        unrelated = tracker.layout.positions.keys().isdisjoint(map(id, parameters_of(optimizer)))
        if unrelated or is_transformed() or is_capturing():
            return None
        self._stepping = optimizer  # a subclass may call its parent's step
        closure: Callable[[], object] | None = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            return self._decide(optimizer)

        def then_decide() -> object:
            loss = closure()
            self._decide(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": then_decide}
        return (args[0], then_decide, *args[2:]), kwargs

    def after_update(self, optimizer: Optimizer, trained: object) -> None:
        if optimizer is self._stepping:
            for parameter, gradient in self._hidden:
                parameter.grad = gradient
            self._hidden, self._stepping = [], None

    def _decide(self, optimizer: Optimizer) -> None:
        own = self._guard(self._own_square, optimizer)
        shared = [own or 0.0, float(own is None), float(self._planned)]
        square, unknown, planned = ranks.mean_over_ranks(shared, self._device())
        if planned:  # so the past is no measure, and nothing from before may come back
            self._planned = False
            self._optimizers = WeakKeyDictionary({one: Outliers() for one in self._optimizers})
            self._rollback = self._rollback and Rollback(self._given)
        outliers = self._optimizers.setdefault(optimizer, Outliers())
        if unknown:
            message = "protect lets an update pass, since its gradient is not known."
            return self._guard.status.say_once("unknown", message)
        norm = math.sqrt(square)
        if not math.isfinite(norm) and hasattr(optimizer, "found_inf"):
            return None  # a scaler's overflow, which a fused optimizer skips by itself
        self._norm = norm if self._norm is None else math.hypot(self._norm, norm)
        if (action := outliers.judge(norm, self._loose)) is not None:
            if not self._actions:  # several optimizers skip one step
                self._actions.append(action)
            self._hidden = [(one, one.grad) for one in parameters_of(optimizer) if one.grad is not None]
            for parameter, _ in self._hidden:
                parameter.grad = None  # a zero gradient would still decay the weights and the moments
            self._guard(self._buffers.restore)
        return None

    def _own_square(self, optimizer: Optimizer) -> float | None:
        """The mean of this over all ranks is the square of the norm, unscaled and before clipping."""
        reading, layout = self._gradients.pending(), self._tracker.layout
        if reading is None or reading.unknown_scale or reading.selection.names is not layout.names:
            return None
        if (sharding := reading.sharding).unknown_reason or sharding.partials or sharding.unknown:
            return None
        ranks.wait_for_device(self._copier)
        weights = np.zeros(len(layout.parameters))
        held = map(id, parameters_of(optimizer))
        weights[[layout.positions[one] for one in held if one in layout.positions]] = 1
        if sharding.ranks and sharding.shares is not None:
            weights *= sharding.shares
        weights = weights[reading.selection.present]
        with np.errstate(all="ignore"):
            divisor = AppliedGradient(reading, None, id(optimizer)).divisor()
            norms = reading.norms.values()[weights > 0] / divisor
            return float(np.square(norms) @ weights[weights > 0]) * max(1, len(sharding.ranks))

    def _loss_of(self, step: Step) -> float | None:
        ranks.wait_for_device(self._copier)
        return None if step.loss is None else settle(step.loss)

    def _judge(self, rollback: Rollback, step: Step, loss: float | None, norm: float | None) -> None:
        seconds = (self._snapshot_seconds, self._tracker.timer.stopwatch.step_seconds or 0.0)
        own = [loss or 0.0, float(loss is None), *seconds, float(self._failed)]
        mean, unknown, snapshot_seconds, step_seconds, failed = ranks.mean_over_ranks(own, self._device())
        self._snapshot_seconds = 0.0
        rollback.pace(snapshot_seconds, step_seconds)
        if failed:
            rollback.give_up()
        elif self._optimizers:
            sample = Sample(step.number, None if unknown else mean, norm, time=step.time, loop=step.loop)
            names = (*(step.custom or ()), *(step.losses or ()))
            sample.custom = dict.fromkeys(names, math.nan)  # only the names count
            skipped = bool(self._actions)
            action = rollback.observe(sample, skipped, lambda: self._take(step.number), self._restore)
            if action is not None:
                self._actions.append(action)
                logger.warning("gradlens-otel: at step %s, %s", f"{step.number:,}", action.told)
        if rollback.given_up:
            why = "a snapshot failed" if failed else "the trouble came back, or came before any snapshot"
            message = f"protect stops rolling back at step {step.number:,}: {why}."
            self._guard.status.say_once("given_up", message)

    def _take(self, step: int) -> TrainingSnapshot | None:
        def take() -> TrainingSnapshot:
            self._check_room()
            return TrainingSnapshot(step, self._tracker.layout, list(self._optimizers))

        began = time.perf_counter()
        snapshot = self._guard(take)
        self._snapshot_seconds, self._failed = time.perf_counter() - began, snapshot is None
        return snapshot

    def _restore(self, snapshot: TrainingSnapshot) -> None:
        self._guard(snapshot.restore, list(self._optimizers))

    def _device(self) -> torch.device:
        return next((one.device for one in self._tracker.layout.parameters), torch.device("cpu"))
