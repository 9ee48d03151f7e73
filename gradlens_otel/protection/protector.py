"""Comes between the gradient and the update, and looks at each step as it ends."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
from torch.optim import Optimizer

from gradlens_otel.collectors.gradients.collector import GradientCollector
from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.collectors.step import Step
from gradlens_otel.config import SettingError
from gradlens_otel.detectors.training_kind import classify
from gradlens_otel.guard import logger
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.protection import leaving_out, ranks
from gradlens_otel.protection.kept import Buffers
from gradlens_otel.protection.outliers import Skips
from gradlens_otel.protection.reach import SEARCHES, Reach
from gradlens_otel.protection.rollback import Rollback, Vote
from gradlens_otel.protection.skipper import Skipper
from gradlens_otel.protection.snapshots import Contents, TrainingSnapshot
from gradlens_otel.records import Action, LoopEvidence, Sample, total_of
from gradlens_otel.tensors import tensors_in
from gradlens_otel.torch_access.copier import settle
from gradlens_otel.torch_access.hooks.internals import is_capturing, is_transformed
from gradlens_otel.torch_access.model.optimizers import parameters_of

# Before any update of the model: other optimizers' steps, and logged steps, after which that is said.
_MOST_OTHERS, _MOST_IDLE = 16, 256


class Protector(Subscriber):
    """With several ranks, it enters one small collective at each optimizer's step, and for rollback one at `log()`."""

    def __init__(self, context: CollectorContext, gradients: GradientCollector) -> None:
        self._settings = settings = context.settings
        self._copier, self._tracker = context.copier, context.tracker
        self._guard = context.health.guard("protection")
        free = psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        megabytes = settings.protect_megabytes
        self._cap = free / 2 if megabytes is None else min(free, megabytes * 1e6)
        self._reach = Reach(self._tracker)
        self._skipper = Skipper(context, gradients, self._cap, self._begin_anew)
        self._skipper.loose = settings.training not in (None, "supervised")
        self._rollback: Rollback | None = None  # made at the first step that it can judge
        self._stepping: list[Optimizer] = []  # a step may call its parent's, or an inner optimizer's
        self._snapshot_seconds = 0.0
        self._idle: int | None = 0  # logged steps, until an optimizer of the model has stepped
        self._active = self._off = self._failed = False
        self._updated = False  # since the last backward pass

    def check(self) -> None:
        """Raises if what was asked for cannot be promised. Call it once the engine is known."""
        if not self._tracker.engine.can_skip:
            raise SettingError(f"protect cannot be used: {self._reach.obstacle()}.")
        # A model that is still to be sharded is measured at its first snapshot.
        if self._settings.protect == "rollback" and (
            ranks.count() == 1 or self._tracker.engine.name != "plain"
        ):
            Contents(self._tracker.layout, ()).check_room(self._cap)

    def attach(self) -> None:
        if not self._off:
            self._active = True
            self._guard(self._skipper.buffers.keep, self._tracker.layout)
            self._tracker.intercept(True)

    def detach(self) -> None:
        self._end_update()
        self._active, self._skipper.buffers = False, Buffers()
        self._tracker.intercept(False)

    def waits(self) -> bool:
        """Whether it waits for the device in every step."""
        fused = all(map(leaving_out.takes_a_flag, self._skipper.optimizers))
        return self._active and (self._settings.protect == "rollback" or not fused)

    def release(self) -> None:
        self._forget_snapshots()

    def rebaseline(self) -> None:
        """It takes effect at the next update, when the other ranks hear of it."""
        self._skipper.planned = True

    def backward_begins(self, outputs: Sequence[Any]) -> None:
        self._skipper.rows = self._skipper.rows * (not self._updated) + (self._guard(self._rows_of_pass) or 0)
        self._updated = False

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        tracker = self._tracker
        if not (self._active and tracker.active) or threading.get_ident() != tracker.hook.thread:
            return None
        if self._stepping:
            self._stepping.append(optimizer)
            return None
        if is_transformed() or is_capturing():
            return None
        if tracker.layout.positions.keys().isdisjoint(map(id, parameters_of(optimizer))):
            self._reach.others_stepped += 1
            return None
        if self._stays_out(self._guard(self._reach.obstacle, optimizer)):
            return None
        self._stepping, self._idle = [optimizer], None
        closure: Callable[[], object] | None = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._stays_out(self._skipper.decide(optimizer))
            return None
        looks = 0

        def then_decide() -> object:
            nonlocal looks
            loss, looks = closure(), looks + 1
            if self._active:
                name = type(optimizer).__name__
                self._stays_out(SEARCHES.format(name) if looks > 1 else self._skipper.decide(optimizer))
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": then_decide}
        return (args[0], then_decide, *args[2:]), kwargs

    def after_update(self, optimizer: Optimizer, trained: object) -> None:
        if self._stepping and optimizer is self._stepping[-1]:
            if len(self._stepping) == 1:
                self._end_update()
            del self._stepping[-1:]

    def end_step(self, step: Step) -> Sequence[Action]:
        self._end_update()
        skipper = self._skipper
        actions: Sequence[Action] = Skips(skipper.rulings) if skipper.rulings else ()
        if not self._active or self._stays_out(self._guard(self._reach.obstacle)):
            skipper.rulings = []
            return actions
        skipper.loose = classify(self._settings.training, step.loop or LoopEvidence(), None) != "supervised"
        if self._idle is not None:
            self._count_idle(self._idle + 1)
        elif self._settings.protect == "rollback" and not skipper.apart:
            actions = self._with_rollback(step, actions)
        skipper.end_step()
        return actions

    def _end_update(self) -> None:
        if self._stepping:
            self._skipper.finish(self._stepping[0])
            self._stepping, self._updated = [], True

    def _rows_of_pass(self) -> int:
        """As a loader drew them, or else of the model's first tensor."""
        timer, places = self._tracker.timer, self._tracker.loaders.places
        if timer.has_batch and isinstance(places, list):
            return len(places)
        return next((one.size(0) for one in tensors_in(timer.inputs) if one.ndim and not one.is_nested), 0)

    def _stays_out(self, why: str | None) -> bool:
        """An update that is being left out is still seen through."""
        if why:
            self._guard.status.unavailable("out_of_reach", f"protect is off, since {why}.")
            self._active, self._off, self._rollback, self._skipper.buffers = False, True, None, Buffers()
            self._tracker.intercept(False)
        return bool(why)

    def _count_idle(self, steps: int) -> None:
        self._idle = steps
        if self._reach.others_stepped >= _MOST_OTHERS or steps >= _MOST_IDLE:
            self._guard.status.say_once(
                "idle",
                "protect does nothing so far, since no optimizer that holds the model's own parameters has stepped. "
                "It cannot protect master weights, or updates made by hand.",
            )

    def _begin_anew(self) -> None:
        if self._rollback is not None and self._rollback.is_young:
            self._guard.status.say_once(
                "rewritten",
                "protect cannot roll back while the program keeps replacing the weights or the optimizer.",
            )
        self._forget_snapshots()

    def _forget_snapshots(self) -> None:
        self._rollback, self._failed = None, False

    def _with_rollback(self, step: Step, skips: Sequence[Action]) -> Sequence[Action]:
        self._guard(ranks.wait_for_device, self._copier)
        self._skipper.hear()
        if self._rollback is not None and self._rollback.given_up:
            return skips
        rollback = self._rollback = self._rollback or Rollback(
            self._settings.training, self._settings.detectors
        )
        own = self._guard(self._vote, rollback, step, skips) or Vote(failed=1)
        vote = Vote(*ranks.most(list(map(float, own)), self._tracker.layout))
        if (action := rollback.act(step.number, vote, self._take, self._restore)) is None:
            return skips
        logger.warning("gradlens-otel: at step %s, %s", f"{step.number:,}", action.told)
        if action.kind != "rollback":
            return [*skips, action]
        self._skipper.end_streaks()
        self._guard(self._skipper.buffers.keep, self._tracker.layout)
        return [*(one._replace(saves=True) for one in skips if one.kind == "skip"), action]

    def _vote(self, rollback: Rollback, step: Step, skips: Sequence[Action]) -> Vote:
        if outside := self._reach.outside():
            message = f"protect cannot roll back while {outside}. Give watch() a dict of all the models."
            self._guard.status.say_once("outside", message)
        skipped = any(one.kind == "skip" for one in skips)
        vote = rollback.judge(_sample_of(step, self._skipper.norm()), skipped, self._skipper.lasting)
        seconds, self._snapshot_seconds = self._snapshot_seconds, 0.0
        changed = bool(outside or (vote.trouble and self._skipper.was_replaced()))
        pace = self._tracker.timer.stopwatch.step_seconds or 0.0
        return Vote(self._failed, vote.trouble, vote.restless, changed, seconds, pace)

    def _contents(self) -> Contents:
        return Contents(self._tracker.layout, self._skipper.optimizers)

    def _take(self, earlier: TrainingSnapshot | None) -> TrainingSnapshot | None:
        def take() -> TrainingSnapshot:
            contents, still = self._contents(), None if earlier is None else earlier.still()
            contents.check_room(self._cap, None if still is None else [one.tensor for one in still])
            return TrainingSnapshot(contents, still or ())

        began = time.perf_counter()
        snapshot = self._guard(take)
        self._snapshot_seconds, self._failed = time.perf_counter() - began, snapshot is None
        return snapshot

    def _restore(self, snapshot: TrainingSnapshot) -> bool:
        """No rank begins unless all can."""

        def restore() -> bool:
            snapshot.restore()
            return True

        for part in (lambda: snapshot.covers(self._contents()), restore):
            if ranks.most([float(not self._guard(part))], self._tracker.layout)[0]:
                return False
        return True


def _sample_of(step: Step, norm: float | None) -> Sample:
    """With all that excuses a rise for the monitor's own detectors: the rates, and the parts of the loss."""
    sample = Sample(step.number, None if step.loss is None else settle(step.loss), norm, time=step.time)
    sample.loop, sample.learning_rates = step.loop, list(map(settle, step.learning_rates))
    sample.learning_rate = max(sample.learning_rates, default=None)
    sample.losses = {name: settle(one) for name, one in (step.losses or {}).items()} or None
    custom = {f"loss/{name}": one for name, one in (sample.losses or {}).items()}
    sample.custom = custom | {name: settle(one) for name, one in (step.custom or {}).items()} or None
    if sample.losses:
        sample.loss = total_of(sample.losses)
    return sample
