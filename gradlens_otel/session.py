"""The wiring of one monitor: collectors, pipeline and exporters, from start to close."""

import time
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from gradlens_otel import lifecycle
from gradlens_otel.catalog import State
from gradlens_otel.collectors.collection import Collection
from gradlens_otel.collectors.probes import EVERY
from gradlens_otel.config import Settings
from gradlens_otel.distributed.identity import identify
from gradlens_otel.guard import Health
from gradlens_otel.pipeline.worker import Pipeline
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
        self.pipeline = Pipeline(self.collection, settings, self.identity, self.health)
        self.exporters = Exporters(settings, self.identity, self.pipeline.snapshot, self.health, self.place)
        self.guard = self.health.guard("monitor")
        self.live = True
        self.abandoned = False
        self._closed = False
        lifecycle.register(self, settings.handle_sigterm)
        self.guard(self.pipeline.start, self.exporters)
        self.collection.attach()

    def place(self) -> tuple[Path, int] | None:
        """The store's file and this attempt's number in it, while it takes what it is given."""
        keeper = self.pipeline.analysis.archive.keeper
        return keeper.place if keeper is not None and keeper.working else None

    def close(self, state: State) -> None:
        if self._closed:
            return
        self._closed, self.live = True, False
        deadline = time.monotonic() + CLOSE_SECONDS
        try:
            self.guard(self.collection.detach)
            self.guard(self.pipeline.stop)
        finally:  # a Ctrl-C may come during the wait
            self.pipeline.end(state if self.pipeline.state == "running" else self.pipeline.state)
            lifecycle.unregister(self)
            self.guard(self.pipeline.store_last)
            self.guard(self.exporters.close)
            self.collection.release()
            if (keeper := self.pipeline.analysis.archive.keeper) is not None:
                keeper.wait(deadline - time.monotonic())

    def note_stop(self) -> None:
        self.pipeline.state = "stopped"

    def abandon(self) -> None:
        """Runs as a finalizer, on any thread and at any moment, so it only sets flags."""
        if self.live:
            self.live, self.abandoned = False, True
            self.collection.fall_silent()
            self.pipeline.end("finished" if self.pipeline.state == "running" else self.pipeline.state)

    def after_fork(self) -> None:
        self._closed, self.live = True, False
        self.collection.fall_silent()
        self.pipeline.after_fork()
