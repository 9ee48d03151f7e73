"""What a monitor does for the parent process."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import psutil

from gradlens_otel.config import Settings
from gradlens_otel.failures import UNSEEN_EXIT, is_cut_off
from gradlens_otel.history.store.store_thread import StoreThread
from gradlens_otel.loop.tracker import StepTracker
from gradlens_otel.notes import notes_in
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel.supervised import startup
from gradlens_otel.supervised.held import HeldIncidents
from gradlens_otel.supervised.link import Link
from gradlens_otel.supervised.trouble import Troubles
from gradlens_otel.worker.live_detection import LiveDetection
from gradlens_otel.worker.worker import Worker
from gradlens_otel_exporters.exporters import Exporters

_WAIT_FOR_STORE = 1.0  # seconds, at one checkpoint
_FREE_SECONDS, _SHARE = 2.0, 0.01  # of the process's time that those waits may take
_WAIT_FOR_KILL = 10.0


class MonitorLink:
    def __init__(
        self,
        link: Link,
        tracker: StepTracker,
        worker: Worker,
        live_detection: LiveDetection,
        store: StoreThread | None,
    ) -> None:
        startup.end()
        self.plan, self.held = link.plan, HeldIncidents(link.plan)
        self._link, self._worker, self._detection, self._store = link, worker, live_detection, store
        self._began, self._waited = time.monotonic(), 0.0
        self._troubles = Troubles(self.held, tracker, worker, live_detection)
        self._leaves_end = self._awaits_kill = False

    def start(self, identity: Identity, settings: Settings, exporters: Exporters) -> None:
        port = urlsplit(exporters.url or "").port
        self._link.describe(
            identity, replace(settings, port=port - identity.local_rank) if port else settings
        )
        self._update(0.0)

        def update() -> None:
            self._link.note.has_page = exporters.has_page()
            self._update(exporters.scrape_gap())

        self._link.start(update)

    def snapshot(self) -> Snapshot:
        return replace(self.held.shown(self._worker.snapshot()), left_to_parent=self._leaves_end)

    def before_save(self) -> None:
        """Have a job that has blown up ended now, since a save may replace its last healthy checkpoint."""
        self._worker.read(lambda: None)
        if (trouble := self._troubles.first(out_of_time=True)) and trouble[0] == "blowup":
            self._worker.store_now(_WAIT_FOR_STORE)
            self._await_kill(trouble)

    def keep_checkpoint(self, count: int) -> None:
        """Wait until it is stored, since a kill may come at once and the restart must know of it."""
        self._link.counters.checkpoints = count
        if self._waited < _FREE_SECONDS + _SHARE * ((began := time.monotonic()) - self._began):
            self._worker.store_now(_WAIT_FOR_STORE)
            self._waited += time.monotonic() - began

    def refuse_fresh_start(self, loaded: Sequence[str]) -> None:
        """Have the job ended before it overwrites its checkpoints, unless it has read one that we missed."""
        if not any(_is_newer(path, self.plan.began) for path in loaded):
            self._await_kill(["scratch", 0, "It began from scratch."])

    def end(self, at_exit: bool) -> bool:
        """Call before the outputs close. True if they should leave the telling to the parent."""
        self._link.stop()
        self._update(self._link.note.scrape_gap)
        failure, restarts = self._detection.failure, "crash" in self.plan.restart_on
        self._leaves_end = (
            self.held.holds_any
            or (failure is not None and (restarts or is_cut_off(failure)))
            or (restarts and self._detection.state == "stopped" and self._has_lost_a_peer())
        )
        note = self._link.note
        note.closed, note.at_exit, note.told = True, at_exit, not self._leaves_end
        note.unseen_exit = self._detection.unclear_end == UNSEEN_EXIT
        self._link.write()
        return self._leaves_end

    def _update(self, scrape_gap: float) -> None:
        note, live, failure = self._link.note, self._detection, self._detection.failure
        note.state, note.error = live.state, None if failure is None else [failure.type, failure.message]
        note.info, note.patience = [note.info[0], live.detection.training], live.detection.longest_silence
        note.scrape_gap = scrape_gap
        if self._store is not None and (place := self._store.place) is not None:
            note.file, note.attempt = str(place[0]), place[1]
        if "stall" in self.plan.restart_on:
            self._troubles.follow_loop()
        trouble = self._troubles.first(out_of_time=live.state != "running")
        if trouble and not note.trouble and live.state == "running":
            self._worker.store_now(_WAIT_FOR_STORE)
        if not self._awaits_kill:
            note.trouble = trouble

    def _await_kill(self, trouble: list[Any]) -> None:
        """Only once, since a parent that does not act has its reason, such as a stop."""
        if not self._awaits_kill and self._detection.state == "running":
            self._awaits_kill, self._link.note.trouble = True, trouble
            self._link.write()
            time.sleep(_WAIT_FOR_KILL)

    def _has_lost_a_peer(self) -> bool:
        """A launcher stops all ranks when one has failed."""
        return any(
            note.state == "failed" or (note.state == "running" and not psutil.pid_exists(note.pid))
            for note in notes_in(self.plan.folder)
        )


def _is_newer(path: str, than: float) -> bool:
    try:
        return os.stat(path).st_mtime >= than
    except OSError:
        return False
