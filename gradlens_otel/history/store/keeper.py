"""The store's own thread. Whatever the disk does, callers here never wait for it unless they ask to."""

import ctypes
import itertools
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakSet

from gradlens_otel.guard import Guard
from gradlens_otel.history.store import schema
from gradlens_otel.history.store.batch import Attempt, Batch, Module, Past
from gradlens_otel.history.store.place import Claim, folder_name
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import NewerFormat, StoreError
from gradlens_otel.history.store.writer import Writer

HUNG_SECONDS = 30.0
_BACKLOG_BYTES, _BACKLOG_ENTRIES = 16 << 20, 20_000  # kept in memory while the disk takes nothing
_FORK_WAIT = 0.25

_keepers: "WeakSet[Keeper]" = WeakSet()


class Keeper:
    def __init__(
        self, directory: str, limit_bytes: float, attempt: Attempt, modules: Sequence[Module], guard: Guard
    ) -> None:
        self.opened = threading.Event()  # the first try to open the file is over, and `past` is final
        self.past: Past | None = None
        self.place: tuple[Path, int] | None = None  # the file, and this process's attempt in it
        self._folder = Path(os.path.abspath(os.path.expanduser(directory)), folder_name(attempt.run))
        self._limit, self._attempt, self._modules, self._guard = limit_bytes, attempt, modules, guard
        self._writer: Writer | None = None
        self._claim: Claim | None = None
        self._pending: Batch | None = None
        self._pending_lock = threading.Lock()
        self._busy = threading.Lock()
        self._busy_since: float | None = None
        self._held_for_fork = False
        self._wake = threading.Event()
        self._ending = False
        self._thread = threading.Thread(target=self._run, name="gradlens-store", daemon=True)
        _keepers.add(self)

    @property
    def working(self) -> bool:
        return not self._guard.reason

    def start(self) -> None:
        self._thread.start()

    def submit(self, batch: Batch) -> None:
        self._queue(batch, newest=True)
        self._wake.set()
        if (since := self._busy_since) is not None and time.monotonic() - since > HUNG_SECONDS:
            self._trouble(f"it has not answered for {HUNG_SECONDS:.0f} seconds")

    def end(self) -> None:
        self._ending = True
        self._wake.set()

    def wait(self, seconds: float) -> None:
        if self._thread.is_alive():
            self._thread.join(max(0.0, seconds))
        if self._thread.is_alive():
            self._trouble("it did not answer before the run ended")

    def _queue(self, batch: Batch, newest: bool) -> None:
        with self._pending_lock:
            if (other := self._pending) is not None:
                batch, later = (other, batch) if newest else (batch, other)
                batch.absorb(later)
                if batch.shed(_BACKLOG_BYTES, _BACKLOG_ENTRIES):
                    self._guard.reason = "unwritable"
            self._pending = batch

    def _run(self) -> None:
        while True:
            ending = self._ending
            with self._busy:
                self._busy_since = time.monotonic()
                self._guard(self._turn)
                self._busy_since = None
                self.opened.set()
                if ending:
                    self._guard(self._close)
                    return
            self._wake.wait()
            self._wake.clear()

    def _turn(self) -> None:
        batch = None
        try:
            if self._writer is not None and not self._writer.path.exists():
                self._close()  # someone deleted the folder, and what follows is still worth keeping
            writer = self._writer = self._writer or self._open()
            self.place = (writer.path, writer.number)
            self.opened.set()
            with self._pending_lock:
                batch, self._pending = self._pending, None
            if batch is not None:
                writer.write(batch)
        except Exception as error:
            if batch is not None:
                self._queue(batch, newest=False)
            if self._writer is not None and schema.is_damage(error):
                self._set_aside(self._writer.path, error)
                self._close()
            else:
                self._trouble(getattr(error, "strerror", None) or str(error))
            return
        self._guard.available()
        if writer.over_limit:
            self._guard.say_once(
                "limit", f"{writer.path} is above store_megabytes: incidents are never dropped."
            )

    def _open(self) -> Writer:
        why = ""
        for count in itertools.count(1):
            folder = self._folder.with_name(f"{self._folder.name}~{count}") if why else self._folder
            path = folder / f"rank-{self._attempt.rank}.sqlite"
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self._claim = Claim(path)
                writer = self._continue(path)
            except (BlockingIOError, NewerFormat) as error:
                self._close()
                why = why or (
                    "a newer release wrote" if isinstance(error, NewerFormat) else "another run is writing"
                )
            except BaseException:
                self._close()
                raise
            else:
                break
        if why:
            self._guard.say_once("twin", f"{why} {self._folder}, so this one is stored in {folder}.")
        return writer

    def _continue(self, path: Path) -> Writer:
        try:
            if path.exists() and path.stat().st_size and not self.opened.is_set():
                self.past = self._past(path)
            return Writer(path, self._limit, self._attempt, self._modules)
        except NewerFormat:
            raise
        except Exception as error:
            if not schema.is_damage(error.__cause__ if isinstance(error.__cause__, Exception) else error):
                raise
            self._set_aside(path, error)
        return Writer(path, self._limit, self._attempt, self._modules)

    def _past(self, path: Path) -> Past | None:
        try:
            return Reader(path).past()
        except StoreError as error:
            if error.__cause__ is not None:
                raise
            return None  # it is empty or not ours, which the writer will find too

    def _set_aside(self, path: Path, error: Exception) -> None:
        aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
        path.rename(aside)
        self._guard.say_once("damaged", f"a damaged run store is now {aside}, and a new one begins. {error}")

    def _close(self) -> None:
        writer, claim, self._writer, self._claim = self._writer, self._claim, None, None
        try:
            if writer is not None:
                writer.close()
        finally:
            if claim is not None:
                claim.release()

    def _trouble(self, cause: str) -> None:
        self._guard.errors += 1
        message = f"the run cannot be stored in {self._folder} for now, and training goes on: {cause}."
        self._guard.unavailable("unwritable", message)


def _before_fork() -> None:
    """A child that uses SQLite would hang on a mutex that was held at the fork."""
    for keeper in list(_keepers):
        since = keeper._busy_since
        hung = since is not None and time.monotonic() - since > _FORK_WAIT
        keeper._held_for_fork = not hung and keeper._busy.acquire(timeout=_FORK_WAIT)


def _in_parent() -> None:
    for keeper in list(_keepers):
        if keeper._held_for_fork:
            keeper._held_for_fork = False
            keeper._busy.release()


def _in_child() -> None:
    for keeper in list(_keepers):
        if keeper._writer is not None:  # closing it here would roll back the parent's transaction
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(keeper._writer.db))
    _keepers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
