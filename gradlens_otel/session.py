"""The wiring of one monitor, from start to close. No other file knows all the parts."""

import errno
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from gradlens_otel import lifecycle
from gradlens_otel.collectors.gradients.collector import GradientCollector
from gradlens_otel.collectors.origin.witness import Witness
from gradlens_otel.collectors.recorder import StepRecorder
from gradlens_otel.collectors.requests import Requests
from gradlens_otel.collectors.setup_inspector import SetupInspector
from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.collectors.signals.deep import Deep
from gradlens_otel.collectors.signals.sampler import Sampler
from gradlens_otel.config import Settings
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.task import TaskSettings
from gradlens_otel.diagnosis.advice import Use
from gradlens_otel.diagnosis.explanation import Explanations
from gradlens_otel.diagnosis.timing import TimeReport, timing_of
from gradlens_otel.distributed.identity import identify
from gradlens_otel.distributed.store import connect
from gradlens_otel.failures import UNSEEN_EXIT, failure_of, state_after
from gradlens_otel.guard import Health
from gradlens_otel.loop.phases import PAUSED
from gradlens_otel.loop.tracker import StepTracker
from gradlens_otel.notes import Counters, Plan
from gradlens_otel.protection.protector import Protector
from gradlens_otel.protection.ranks import wait_for_device
from gradlens_otel.records import Failure, Update
from gradlens_otel.saving import calls
from gradlens_otel.saving.resuming import among, resumed_step
from gradlens_otel.saving.saves import Saves
from gradlens_otel.supervised.link import Link, plan_here
from gradlens_otel.supervised.monitor_link import MonitorLink
from gradlens_otel.torch_access.copier import HostCopier
from gradlens_otel.torch_access.exits import UnseenExit
from gradlens_otel.torch_access.model.optimizers import optimizers_of
from gradlens_otel.torch_access.model.scaler import ScalerFinder
from gradlens_otel.worker.analysis import Analysis
from gradlens_otel.worker.cost import OwnCost
from gradlens_otel.worker.inbox import Inbox
from gradlens_otel.worker.live_detection import LiveDetection
from gradlens_otel.worker.liveness import Liveness
from gradlens_otel.worker.series.efficiency import Efficiency
from gradlens_otel.worker.series.history import History
from gradlens_otel.worker.series.layers import LayerFigures
from gradlens_otel.worker.series.progress import Progress, Totals
from gradlens_otel.worker.series.system import System
from gradlens_otel.worker.series.time_use import TimeUse
from gradlens_otel.worker.storing.feeder import StoreFeeder
from gradlens_otel.worker.worker import LONGEST_WAIT, Worker
from gradlens_otel_exporters.exporters import Exporters

_NAMES = "~/.cache/gradlens-otel"  # where runs that are not stored tell their names apart
CLOSE_SECONDS = 4.5  # after which close() no longer waits for the run store


class Session:
    """Threads and hooks hold this, and never the `Monitor`, so that dropping that one can be noticed."""

    def __init__(
        self, roots: Mapping[str, nn.Module], optimizer: object, scaler: object, settings: Settings
    ) -> None:
        task_settings = TaskSettings(
            settings.training, settings.objective, settings.direction, settings.limits
        )
        lifecycle.close_abandoned()
        self.health = health = Health()
        folder = settings.directory if settings.store else _NAMES
        self.identity = identity = replace(identify(settings.run, folder=folder), labels=settings.labels)
        self.model: object = roots  # which the layout holds only weakly
        self.requests = requests = Requests(may_probe=settings.signals.get("blame", True))
        copier, thread = HostCopier(), threading.get_ident()
        inbox = Inbox(copier, health)
        link = (
            Link(plan, "monitor", health.guard("parent", background=True)) if (plan := plan_here()) else None
        )

        # On the training thread.
        self.tracker = tracker = StepTracker(roots, optimizers_of(optimizer), copier, health, thread)
        finder = ScalerFinder(scaler, copier, thread, tracker.loss_scale)
        context = CollectorContext(settings, health, copier, tracker, finder, requests)
        gradients, sampler = GradientCollector(context, inbox.put), Sampler(context)
        inspector = SetupInspector(tracker, health.guard("setup"))
        self._protector = Protector(context, gradients) if settings.protect else None
        for subscriber in filter(None, (gradients, gradients.schedule, sampler, inspector, self._protector)):
            tracker.subscribe(subscriber)
        protect = None if self._protector is None else self._protector.end_step
        counters = Counters() if link is None else link.counters
        may_wait = bool if self._protector is None else self._protector.waits
        witness = Witness(context, gradients, partial(wait_for_device, copier), may_wait, self._bad_steps)
        self.recorder = StepRecorder(
            context, gradients, sampler, inspector, witness, protect, inbox.put, counters
        )
        if settings.deep is not None:
            sampler.signal(Deep, "The setting deep").choose(tracker.layout, settings.deep)

        # On the worker.
        loop, liveness = self.recorder.state, Liveness(tracker.phases, tracker.hook, copier)
        stopwatch = tracker.timer.stopwatch
        self.time_use = TimeUse(stopwatch.seconds_apart, loop, health.guard("timing"))
        detection = Detection(
            settings.detectors,
            task_settings=task_settings,
            stall_after=settings.stall_after,
            health=health,
            now=time.monotonic(),
        )
        self._feeder = feeder = StoreFeeder(
            detection,
            self.time_use,
            tracker.layout,
            settings,
            identity,
            health,
            lambda: tracker.loaders.epochs,
        )
        self.live_detection = LiveDetection(
            detection, feeder, inbox, liveness, loop, requests, identity, health
        )
        self.store, self.history, totals = feeder.store_thread, History(), Totals(bool(settings.protect))
        self.layers = LayerFigures(settings.activations_every, identity.rank == 0, loop, sampler.guard)
        progress = Progress(health.guard("pipeline"), sampler.guard)
        consumers = [
            totals,
            progress,
            Efficiency(loop, settings, health),
            self.layers,
            self.history,
            self.time_use,
        ]
        consumers.append(OwnCost(health, settings.gradients_every))
        self.analysis = Analysis(
            self.live_detection, feeder, System(tracker.waits, loop, health), consumers, health
        )
        self.worker = Worker(
            self.analysis,
            self.live_detection,
            feeder,
            totals,
            inbox,
            loop,
            stopwatch.phase_seconds,
            self.recorder.poll,
            settings,
            identity,
            health,
            self._publish,
            time.time() if link is None else link.note.started,
        )

        self.guard = health.guard("monitor")
        parts = (tracker, self.worker, self.live_detection, self.store)
        self._parent = parent = None if link is None else MonitorLink(link, *parts)
        keep = parent.keep_checkpoint if parent else lambda _: inbox.wake()
        self.saves = Saves(
            tracker, self.recorder, self.live_detection.files, self._before_save, keep, self.guard
        )
        tracker.subscribe(self.saves)
        snapshot = parent.snapshot if parent else self.worker.snapshot
        self.exporters = Exporters(settings, identity, snapshot, health, self.place, connect)
        self.begun = False  # a step has been logged
        self.live = True
        self.abandoned = False
        self._closed = False
        try:
            lifecycle.register(self, settings.handle_sigterm)
            self.guard(self.worker.start)
            if parent is not None:
                self.guard(parent.start, identity, settings, self.exporters)
            self.guard(calls.listen, self.saves)
            self.attach()
            if self._protector is not None:
                self._protector.check()
        except BaseException as error:  # an interrupt, after which nobody holds a monitor to close
            self.close(error)
            raise

    def _bad_steps(self, first: int | None) -> Collection[int] | None:
        return self._feeder.bad_steps(first)

    def _publish(self, update: Update) -> None:
        self.exporters.publish(update if self._parent is None else self._parent.held.passed(update))

    def _before_save(self) -> None:
        if self._parent is not None and "blowup" in self._parent.plan.restart_on:
            self.recorder.check_weights()
            self._parent.before_save()

    def timing(self) -> TimeReport:
        """Call this and `explain` through the worker's `read`."""
        use = Use(self.time_use.seconds(self.worker.ended or time.monotonic()), self.time_use.facts())
        return timing_of(use, self.time_use.median_step())

    def explain(self) -> Explanations:
        found = self.live_detection.explain()
        found.timing = self.timing()
        return found

    def steps_done(self) -> int:
        """By the checkpoint that the program has loaded. Ranks can agree on that only if all of them ask."""
        alone = self.identity.world_size == 1
        if not (calls.loaded if alone else Plan.given()):
            return 0
        return resumed_step(
            partial(self._feeder.earlier_checkpoints, LONGEST_WAIT), list(calls.loaded), self.identity
        )

    def begin(self, step: object) -> None:
        """Call before the first step is handed over, with the number that the user gave it."""
        self.begun = True
        if step is None:
            self.tracker.step += self.steps_done()
        self.recorder.counters.first_step = self.tracker.step
        parent, first = self._parent, self.tracker.step <= 1 and self.identity.rank == 0
        if first and parent is not None and parent.plan.must_resume:
            loaded = list(calls.loaded)
            if not among(self._feeder.earlier_checkpoints(LONGEST_WAIT), loaded):
                parent.refuse_fresh_start(loaded)

    def attach(self) -> None:
        self.tracker.attach()
        self.recorder.attach()
        if self._protector is not None:
            self._protector.attach()

    def detach(self) -> None:
        if self._protector is not None:
            self._protector.detach()
        self.tracker.detach()
        self.recorder.detach()

    def rebaseline(self) -> None:
        if self._protector is not None:
            self._protector.rebaseline()
        self.recorder.rebaseline()

    def place(self) -> tuple[Path, int] | None:
        """The store's file and this attempt's number in it, while it takes what it is given."""
        return self.store.place if self.store is not None and self.store.working else None

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the run, if anything did."""
        if self._closed:
            return
        with lifecycle.closing(self, error), ExitStack() as later:  # which an interrupt cannot skip
            if self._closed:  # by a signal's handler, meanwhile
                return
            self._closed, self.live = True, False
            state, worker = state_after(error), self.worker
            failure = failure_of(error) if error is not None and state == "failed" else None
            self.live_detection.unclear_end = self._unclear_end(error, failure)
            if (store_thread := self.store) is not None:
                deadline = time.monotonic() + CLOSE_SECONDS
                later.callback(lambda: store_thread.wait(deadline - time.monotonic()))
            later.callback(setattr, self, "model", None)
            later.callback(self.recorder.release)
            later.callback(self.tracker.close)
            if self._protector is not None:
                later.callback(self._protector.release)
            later.callback(self.guard, self._close_outputs)
            later.callback(self.guard, worker.store_last)
            later.callback(worker.end, state, failure, overrules=_lost_work(error))
            later.callback(self.guard, worker.stop)
            later.callback(self.guard, self.detach)
            self.guard(self.saves.close)
            if state != "failed" and not self.abandoned:
                self.guard(self.recorder.end, by_itself=state == "finished")

    def _close_outputs(self) -> None:
        left_to_parent = self._parent is not None and self.guard(self._parent.end, lifecycle.is_exiting())
        self.exporters.close(linger=not left_to_parent)

    def _unclear_end(self, error: BaseException | None, failure: Failure | None) -> str | None:
        if isinstance(error, UnseenExit):
            return UNSEEN_EXIT
        # After SIGTERM a script may leave by an exception of its own, and its workers and peers are dying too.
        if failure and self.live_detection.state == "stopped" and failure.type != "SystemExit":
            return (
                None if "DataLoader worker" in failure.message else f"After SIGTERM it raised {failure.type}."
            )
        return None

    def release_model(self) -> None:
        """The program has deleted it. The run stays open, since the program may yet fail."""
        self.guard(self.recorder.end, by_itself=True)
        self.tracker.phases.enter(PAUSED)
        self.guard(self.detach)
        if self._protector is not None:
            self._protector.release()
        self.tracker.release()
        self.recorder.release()

    def note_stop(self) -> None:
        self.worker.note_stop()

    def abandon(self) -> None:
        """Runs as a finalizer, on any thread and at any moment, so it only sets flags."""
        if self.live:
            self.live, self.abandoned = False, True
            self.tracker.fall_silent()
            self.saves.fall_silent()
            self.worker.end("finished", for_now=True)  # the program may yet fail

    def after_fork(self) -> None:
        self._closed, self.live = True, False
        self.tracker.fall_silent()
        self.saves.fall_silent()
        self.worker.after_fork()


def _lost_work(error: BaseException | None) -> bool:
    """Whether it is a file's error, as from a last save, which no SIGTERM excuses."""
    return isinstance(error, OSError) and (
        error.filename is not None or error.errno in (errno.ENOSPC, errno.EDQUOT)
    )
