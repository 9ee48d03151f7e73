"""The wiring of one monitor, from start to close. No other file knows all the parts."""

import errno
import math
import os
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from torch import nn

from gradlens_otel import lifecycle
from gradlens_otel.collectors.collection import Collection
from gradlens_otel.collectors.copier import HostCopier
from gradlens_otel.collectors.gradients.follower import GradientFollower
from gradlens_otel.collectors.hooks.forward import ForwardHook
from gradlens_otel.collectors.model.layout import Layout
from gradlens_otel.collectors.model.optimizers import Optimizers
from gradlens_otel.collectors.model.scaler import ScalerFinder
from gradlens_otel.collectors.phases import PAUSED
from gradlens_otel.collectors.requests import Requests
from gradlens_otel.collectors.signals.base import Surroundings
from gradlens_otel.collectors.signals.deep import Deep
from gradlens_otel.collectors.signals.sampler import Sampler
from gradlens_otel.collectors.system.liveness import Liveness
from gradlens_otel.collectors.system.waits import Waits
from gradlens_otel.config import Settings
from gradlens_otel.detectors.goal import Goal
from gradlens_otel.detectors.judge import Judge
from gradlens_otel.distributed.identity import identify
from gradlens_otel.distributed.store import connect
from gradlens_otel.guard import Health
from gradlens_otel.process.exits import UnseenExit
from gradlens_otel.process.failures import failure_of, state_after
from gradlens_otel.protection.protector import Protector
from gradlens_otel.records import Failure
from gradlens_otel.redaction import without_secrets
from gradlens_otel.worker.analysis import Analysis
from gradlens_otel.worker.judging import Judging
from gradlens_otel.worker.series.efficiency import Efficiency
from gradlens_otel.worker.series.history import History
from gradlens_otel.worker.series.layers import LayerFigures
from gradlens_otel.worker.series.progress import Progress, Totals
from gradlens_otel.worker.series.system import System
from gradlens_otel.worker.storing.archive import Archive
from gradlens_otel.worker.worker import Worker
from gradlens_otel_exporters.exporters import Exporters

_NAMES = "~/.cache/gradlens-otel"  # where runs that are not stored tell their names apart
CLOSE_SECONDS = 4.5  # after which close() no longer waits for the run store


class Session:
    """Threads and hooks hold this, and never the `Monitor`, so that dropping that one can be noticed."""

    def __init__(self, roots: Mapping[str, nn.Module], scaler: object, settings: Settings) -> None:
        goal = Goal(settings.training, settings.objective, settings.direction, settings.limits)
        lifecycle.close_abandoned()
        self.health = health = Health()
        folder = settings.directory if settings.store else _NAMES
        self.identity = identity = replace(identify(settings.run, folder=folder), labels=settings.labels)
        self.model: object = roots  # which the layout holds only weakly
        self.requests = requests = Requests()
        layout, copier, waits, thread = Layout(roots), HostCopier(), Waits(), threading.get_ident()

        # On the training thread.
        hook, finder = ForwardHook(layout, thread), ScalerFinder(scaler, copier, thread)
        around = Surroundings(settings, health, copier, hook, Optimizers(copier), finder, requests)
        sampler = Sampler(around)
        if settings.deep is not None:
            sampler.signal(Deep).choose(layout, settings.deep)
        self.collection = Collection(around, GradientFollower(layout, around, sampler, waits), sampler)

        self._protector = Protector(around, self.collection.gradients) if settings.protect else None
        if self._protector is not None:
            self.collection.protect = self._protector.end_step

        # On the worker.
        loop, liveness = self.collection.state, Liveness(self.collection.phases, hook)
        judge = Judge(settings.detectors, goal=goal, stall_after=settings.stall_after, health=health)
        archive = Archive(judge, layout, settings, identity, health)
        self.judging = Judging(judge, archive, liveness, loop, requests, identity, health)
        self.store, self.history, totals = archive.keeper, History(), Totals(bool(settings.protect))
        self.layers = LayerFigures(settings.activations_every, identity.rank == 0, loop, sampler.guard)
        progress = Progress(health.guard("pipeline"))
        consumers = [totals, progress, Efficiency(loop, settings, health), self.layers, self.history]
        self.analysis = Analysis(self.judging, archive, System(waits, loop, health), consumers, health)
        self.worker = Worker(
            self.analysis, self.judging, archive, totals, copier, loop, settings, identity, health
        )
        self.collection.hand_over = self.worker.inbox.put

        self.exporters = Exporters(settings, identity, self.worker.snapshot, health, self.place, connect)
        self.guard = self.health.guard("monitor")
        self.live = True
        self.abandoned = False
        self._closed = False
        self._last_saved = 0.0
        try:
            lifecycle.register(self, settings.handle_sigterm)
            self.guard(self.worker.start, self.exporters.publish)
            self.attach()
            if self._protector is not None:
                self._protector.check()
        except BaseException as error:  # an interrupt, after which nobody holds a monitor to close
            self.close(error)
            raise

    def attach(self) -> None:
        self.collection.attach()
        if self._protector is not None:
            self._protector.attach()

    def detach(self) -> None:
        if self._protector is not None:
            self._protector.detach()
        self.collection.detach()

    def rebaseline(self) -> None:
        if self._protector is not None:
            self._protector.rebaseline()
        self.collection.rebaseline()

    def checkpoint(self, path: object) -> None:
        text = os.fsdecode(path) if isinstance(path, bytes | os.PathLike) else str(path)
        text = without_secrets(text) if "://" in text else text
        # A checkpoint is known by its time, which so must rise even if the clock is set back.
        self._last_saved = max(time.time(), math.nextafter(self._last_saved, math.inf))
        self.judging.files.follow(text, self._last_saved)
        self.collection.checkpoint(text, self._last_saved)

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
            self.judging.end_in_doubt = self._doubt_of(error, failure)
            if (keeper := self.store) is not None:
                deadline = time.monotonic() + CLOSE_SECONDS
                later.callback(lambda: keeper.wait(deadline - time.monotonic()))
            later.callback(setattr, self, "model", None)
            later.callback(self.collection.release)
            if self._protector is not None:
                later.callback(self._protector.release)
            later.callback(self.guard, self.exporters.close)
            later.callback(self.guard, worker.store_last)
            later.callback(worker.end, state, failure, overrules=_lost_work(error))
            later.callback(self.guard, worker.stop)
            later.callback(self.guard, self.detach)
            if state != "failed" and not self.abandoned:
                self.guard(self.collection.end, by_itself=state == "finished")

    def _doubt_of(self, error: BaseException | None, failure: Failure | None) -> str | None:
        if isinstance(error, UnseenExit):
            return "The program left by a SystemExit whose status cannot be seen, and may have failed."
        # After SIGTERM a script may leave by an exception of its own, and its workers and peers are dying too.
        if failure and self.judging.state == "stopped" and failure.type != "SystemExit":
            return (
                None if "DataLoader worker" in failure.message else f"After SIGTERM it raised {failure.type}."
            )
        return None

    def release_model(self) -> None:
        """The program has deleted it. The run stays open, since the program may yet fail."""
        self.guard(self.collection.end, by_itself=True)
        self.collection.phases.enter(PAUSED)
        self.guard(self.detach)
        if self._protector is not None:
            self._protector.release()
        self.collection.release()

    def note_stop(self) -> None:
        self.worker.note_stop()

    def abandon(self) -> None:
        """Runs as a finalizer, on any thread and at any moment, so it only sets flags."""
        if self.live:
            self.live, self.abandoned = False, True
            self.collection.fall_silent()
            self.worker.end("finished", for_now=True)  # the program may yet fail

    def after_fork(self) -> None:
        self._closed, self.live = True, False
        self.collection.fall_silent()
        self.worker.after_fork()


def _lost_work(error: BaseException | None) -> bool:
    """Whether it is a file's error, as from a last save, which no SIGTERM excuses."""
    return isinstance(error, OSError) and (
        error.filename is not None or error.errno in (errno.ENOSPC, errno.EDQUOT)
    )
