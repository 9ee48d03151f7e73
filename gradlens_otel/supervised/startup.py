"""Finds a hang between the first sign that a process will train and its first backward, when no monitor exists."""

import os
import threading
import time
from collections.abc import Sequence
from typing import ClassVar

from gradlens_otel.config import load_settings
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.guard import Health
from gradlens_otel.loop.phases import PAUSED
from gradlens_otel.loop.stopwatch import STARTUP
from gradlens_otel.notes import Plan, notes_in
from gradlens_otel.records import Activity, Incident
from gradlens_otel.supervised.link import Link, plan_here
from gradlens_otel.supervised.stalled import StalledStart
from gradlens_otel.torch_access.prompt import is_idle
from gradlens_otel.torch_access.stacks import location_in, stack_of

# A wait in these wakes now and then, which is no progress.
_POLLING = ("torch.utils.data", "multiprocessing", "selectors", "threading", "queue", "subprocess")


class _Startup:
    """Any move of the thread's stack is a sign of life, so only a process that stands still opens a stall."""

    of_process: ClassVar[dict[int, "_Startup | None"]] = {}  # by pid, since a forked child inherits it

    def __init__(self, plan: Plan) -> None:
        self._plan, self._thread = plan, threading.get_ident()
        self._settings = settings = load_settings({})
        self._health = Health()
        self._detection = Detection(settings.detectors, stall_after=settings.stall_after)
        self._seen: object = None
        self._moved = time.monotonic()
        self._stalled: StalledStart | None = None
        self._lock = threading.RLock()
        self._ended = False
        self._link = Link(plan, "starting", self._health.guard("parent", background=True))
        self._link.note.patience = self._detection.longest_silence
        self._link.start(self._look)

    def end(self) -> None:
        with self._lock:
            self._ended = True
            self._show(self._detection.tick(now := time.monotonic(), Activity(PAUSED, True, now)))
            self._link.note.state = "finished"
        self._link.stop()
        self._link.write()

    def _look(self) -> None:
        now, frames = time.monotonic(), stack_of(self._thread)
        seen = [
            (frame.f_code, frame.f_lineno)
            for frame in frames
            if not str(frame.f_globals.get("__name__")).startswith(_POLLING)
        ]
        if seen != self._seen or not frames or is_idle(self._thread, frames):
            self._seen, self._moved = seen, now
        # Another process trains, and this one has only started it, or helps it.
        if now - self._moved > 1 and any(note.kind == "monitor" for note in notes_in(self._plan.folder)):
            return self.end()
        with self._lock:
            if not self._ended:
                self._show(
                    self._detection.tick(now, Activity(STARTUP, True, self._moved, location_in(frames)))
                )
            if self._stalled is not None:
                self._stalled.show_life()

    def _show(self, changes: Sequence[Incident]) -> None:
        for incident in changes:
            facts, is_open = (
                self._detection.incident_tracker.facts_of(incident),
                incident.resolved_step is None,
            )
            if "stall" in self._plan.restart_on:
                self._link.note.trouble = ["stall", 0, facts["summary"]] if is_open else None
            elif is_open:
                self._stalled = StalledStart(self._settings, self._link, incident, facts)
            elif (stalled := self._stalled) is not None:
                self._stalled = None
                stalled.end(incident)


def begin() -> None:
    """Call on the thread that is going to train. Only a process's first call counts."""
    if os.getpid() not in _Startup.of_process and (plan := plan_here()) is not None:
        _Startup.of_process[os.getpid()] = None
        if load_settings({}).enabled:
            _Startup.of_process[os.getpid()] = _Startup(plan)


def end() -> None:
    startup, _Startup.of_process[os.getpid()] = _Startup.of_process.get(os.getpid()), None
    if startup is not None:
        startup.end()
