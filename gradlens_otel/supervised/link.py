"""Keeps a process's note up to date, from a thread of its own."""

import faulthandler
import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

import torch

from gradlens_otel.config import Settings
from gradlens_otel.guard import Guard
from gradlens_otel.notes import STACK_SIGNAL, Counters, Note, Plan
from gradlens_otel.paths import absolute
from gradlens_otel.records import Identity

PERIOD = 0.25  # seconds between two heartbeats
_RENEW_SECONDS = 600.0  # so that a cleaner of old temporary files spares the note
_OF_OUTPUTS = ("serve", "host", "port", "token", "tls_certificate", "tls_key", "linger", "webhook", "store")
_PATHS = ("token_file", "file_sd", "textfile", "directory")


def plan_here() -> Plan | None:
    """None also on another host than the parent's, to which a launcher has passed the environment."""
    plan = Plan.given()
    return plan if plan is not None and os.path.isdir(plan.folder) else None


class Link:
    """`update` is called before each heartbeat, and changes `note`."""

    def __init__(self, plan: Plan, kind: Literal["monitor", "starting"], guard: Guard) -> None:
        self.note = Note(kind, os.getpid(), time.time())
        self.note.info = [str(torch.__version__), "supervised"]
        self.counters = guard(self.note.share_counters, plan.folder) or Counters()
        self.plan, self._guard = plan, guard
        self._written: tuple[Note | None, float] = (None, 0.0)
        self._ending = threading.Event()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        guard(_offer_stacks, plan.folder, os.getpid())

    def describe(self, identity: Identity, settings: Settings) -> None:
        self.note.identity = asdict(identity)
        paths = {}
        with suppress(OSError):  # the parent's working directory may be another
            paths = {name: str(absolute(path)) for name in _PATHS if (path := getattr(settings, name))}
        self.note.settings = {name: getattr(settings, name) for name in _OF_OUTPUTS} | paths

    def start(self, update: Callable[[], object]) -> None:
        self.counters.heartbeats = 1
        self.write()
        self._thread = threading.Thread(target=self._run, args=(update,), name="gradlens-parent", daemon=True)
        self._thread.start()

    def write(self) -> None:
        with self._lock:
            note, (last, then) = replace(self.note), self._written
            if note != last or time.monotonic() > then + _RENEW_SECONDS:
                self._guard(note.write, self.plan.folder)
                self._written = (note, time.monotonic())

    def stop(self) -> None:
        self._ending.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(2.0)

    def _run(self, update: Callable[[], object]) -> None:
        while not self._ending.wait(PERIOD):
            self.counters.heartbeats += 1
            self._guard(update)
            self.write()


@functools.cache
def _offer_stacks(folder: str, pid: int) -> None:
    """faulthandler needs no interpreter lock, so this works in a process that hangs in native code."""
    descriptor = os.open(Path(folder, f"{pid}.stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(STACK_SIGNAL, descriptor, chain=True)
