"""The wiring of one monitor: collectors, pipeline and exporters, from start to close."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from torch import nn

from gradlens_otel import lifecycle
from gradlens_otel.collectors.collection import Collection
from gradlens_otel.collectors.signals.probes import EVERY
from gradlens_otel.config import Settings
from gradlens_otel.distributed.identity import identify
from gradlens_otel.guard import Health
from gradlens_otel.worker.worker import Worker
from gradlens_otel_exporters.exporters import Exporters

CLOSE_SECONDS = 4.5  # after which close() no longer waits for the run store


class Session:
    """Threads and hooks hold this, and never the `Monitor`, so that dropping that one can be noticed."""

    def __init__(self, roots: Mapping[str, nn.Module], scaler: object, settings: Settings) -> None:
        lifecycle.close_abandoned()
        self.health = Health()
        self.identity = identify(settings.run)
        self.collection = Collection(roots, settings.activations_every, scaler, self.health)
        self.collection.probes.every = settings.deep_every or settings.activations_every or EVERY
        if settings.deep is not None:
            self.collection.probes.choose(self.collection.layout, settings.deep)
        self.worker = Worker(self.collection, settings, self.identity, self.health)
        self.exporters = Exporters(settings, self.identity, self.worker.snapshot, self.health, self.place)
        self.guard = self.health.guard("monitor")
        self.live = True
        self.abandoned = False
        self._closed = False
        self._last_saved = 0.0
        try:
            lifecycle.register(self, settings.handle_sigterm)
            self.guard(self.worker.start, self.exporters)
            self.collection.attach()
        except BaseException as error:  # an interrupt, after which nobody holds a monitor to close
            self.close(error)
            raise

    def checkpoint(self, path: object) -> None:
        text = os.fsdecode(path) if isinstance(path, bytes | os.PathLike) else str(path)
        # A checkpoint is known by its time, which so must rise even if the clock is set back.
        self._last_saved = max(time.time(), math.nextafter(self._last_saved, math.inf))
        self.worker.analysis.files.follow(text, self._last_saved)
        self.collection.checkpoint(text, self._last_saved)

    def place(self) -> tuple[Path, int] | None:
        """The store's file and this attempt's number in it, while it takes what it is given."""
        keeper = self.worker.analysis.archive.keeper
        return keeper.place if keeper is not None and keeper.working else None

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the run, if anything did."""
        if self._closed:
            return
        with lifecycle.closing(self, error), ExitStack() as later:  # which an interrupt cannot skip
            if self._closed:  # by a signal's handler, meanwhile
                return
            self._closed, self.live = True, False
            state, pipeline = lifecycle.state_after(error), self.worker
            failure = lifecycle.failure_of(error) if error is not None and state == "failed" else None
            if (keeper := pipeline.analysis.archive.keeper) is not None:
                deadline = time.monotonic() + CLOSE_SECONDS
                later.callback(lambda: keeper.wait(deadline - time.monotonic()))
            later.callback(self.collection.release)
            later.callback(self.guard, self.exporters.close)
            later.callback(self.guard, pipeline.store_last)
            later.callback(lifecycle.unregister, self)
            later.callback(pipeline.end, state, failure)
            later.callback(self.guard, pipeline.stop)
            later.callback(self.guard, self.collection.detach)
            if state != "failed" and not self.abandoned:
                self.guard(self.collection.check_last_weights)

    def note_stop(self) -> None:
        self.worker.note_stop()

    def abandon(self) -> None:
        """Runs as a finalizer, on any thread and at any moment, so it only sets flags."""
        if self.live:
            self.live, self.abandoned = False, True
            self.collection.fall_silent()
            self.worker.end("finished")

    def after_fork(self) -> None:
        self._closed, self.live = True, False
        self.collection.fall_silent()
        self.worker.after_fork()
