"""The store's own thread. Whatever the disk does, callers here never wait for it unless they ask to."""

import ctypes
import errno
import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakSet

from gradlens_otel.guard import Guard
from gradlens_otel.history.store.batch import Attempt, Batch, Module, Past
from gradlens_otel.history.store.batch_files import write_batch
from gradlens_otel.history.store.rank_file import RankFile

HUNG_SECONDS = 30.0
_BACKLOG_BYTES, _BACKLOG_ENTRIES = 16 << 20, 20_000  # kept in memory while the disk takes nothing
_FORK_WAIT = 0.25
_SOON, _LATER = 0.2, 2.0  # seconds until the next try: while trouble is new or close() waits, and after that
_HURRY_SECONDS = 5.0
_MOST_LEFT = 8  # closed runs that still wait for the disk, each with its thread and backlog
# A directory that has given only these is set up wrongly, which is not worth a wait at every close().
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST)

_store_threads: "WeakSet[StoreThread]" = WeakSet()
_left: "list[StoreThread]" = []  # oldest first


class StoreThread:
    def __init__(
        self, directory: str, limit_bytes: float, attempt: Attempt, modules: Sequence[Module], guard: Guard
    ) -> None:
        self.opened = threading.Event()  # the first try to open the file is over
        self.written = threading.Event()  # all that was submitted is in the file
        self.place: tuple[Path, int] | None = None  # the file, and this process's attempt in it
        self._file = RankFile(directory, limit_bytes, attempt, modules, guard)
        self.room_for_batches = 0.0  # bytes, beside `limit_bytes`
        self._guard = guard
        self._pending: Batch | None = None
        self._pending_lock = threading.Lock()
        self._busy = threading.Lock()
        self._busy_since: float | None = None
        self._held_for_fork = False
        self._wake = threading.Event()
        self._ending = self._given_up = self._never_writable = False
        self._hurry_until = 0.0
        self._released = threading.Event()  # close() need not wait any longer
        self._earlier = list(_left)
        self._thread = threading.Thread(target=self._run, name="gradlens-store", daemon=True)
        _store_threads.add(self)

    @property
    def past(self) -> Past | None:
        return self._file.past

    @property
    def earlier(self) -> list[Attempt]:
        return self._file.earlier

    @property
    def working(self) -> bool:
        return not self._guard.status.reason

    def start(self) -> None:
        self._thread.start()

    def submit(self, batch: Batch) -> None:
        self._queue(batch, newest=True)
        self._wake.set()
        if (since := self._busy_since) is not None and time.monotonic() - since > HUNG_SECONDS:
            self._trouble(f"it has not answered for {HUNG_SECONDS:.0f} seconds")

    def end(self) -> None:
        """What is still to be written is tried until it is, for as long as the process lives."""
        self._ending, self._hurry_until = True, time.monotonic() + _HURRY_SECONDS
        self._wake.set()

    def wait(self, seconds: float) -> None:
        if not self._thread.is_alive():
            return
        if not self._released.wait(max(0.0, seconds)):
            self._trouble("it did not answer before the run ended")
        elif not self._never_writable:
            self._thread.join(_SOON)
            return
        _left[:] = [*(one for one in _left if one._thread.is_alive()), self]
        for oldest in _left[:-_MOST_LEFT]:
            oldest._given_up = True
            oldest._wake.set()

    def _queue(self, batch: Batch, newest: bool) -> None:
        with self._pending_lock:
            if (other := self._pending) is not None:
                batch, later = (other, batch) if newest else (batch, other)
                batch.absorb(later)
                if batch.shed(_BACKLOG_BYTES, _BACKLOG_ENTRIES):
                    self._guard.status.unavailable("unwritable")
            self._pending = batch
            self.written.clear()

    def _run(self) -> None:
        while True:
            ending = self._ending
            with self._busy:
                self._busy_since = time.monotonic()
                with self._guard.charged():
                    done = self._try_to_write()
                if over := (ending and done) or self._given_up:
                    self._file.close()
                    self._pending, self._earlier = None, []
                self._busy_since = None
            self.opened.set()
            if over or (ending and self._never_writable):
                self._released.set()
            if over:
                return
            if done and not self._ending:
                self._hurry_until = 0.0
            elif not self._hurry_until:
                self._hurry_until = time.monotonic() + _HURRY_SECONDS
            self._wake.wait(None if done else _SOON if time.monotonic() < self._hurry_until else _LATER)
            self._wake.clear()

    def _try_to_write(self) -> bool:
        """True if all that was handed over is in the file."""
        self._never_writable = False
        try:
            self._follow_earlier()
            return self._write()
        except Exception as error:
            refused = getattr(error, "errno", None) in _LASTING or _is_read_only(error)
            self._never_writable = refused and self.place is None
            self._trouble(getattr(error, "strerror", None) or str(error))
            return False

    def _follow_earlier(self) -> None:
        """A closed run of the same name that still waits for the disk goes first, so attempts keep their order."""
        for other in self._earlier:
            if (other._file.folder, other._file.name) == (self._file.folder, self._file.name):
                other._wake.set()
                deadline = time.monotonic() + _LATER
                while other._thread.is_alive() and time.monotonic() < deadline:
                    other._thread.join(_SOON / 4)
                    if other._never_writable:
                        return
                if other._thread.is_alive():
                    raise OSError(errno.EBUSY, "the attempt before it is still to be written")
        self._earlier = []

    def _write(self) -> bool:
        if (writer := self._file.open()) is None:
            return False
        self.place = (writer.path, writer.number)
        self.opened.set()
        with self._pending_lock:
            batch, self._pending = self._pending, None
        if batch is not None:
            self._write_files(batch, writer.path.parent)
            try:
                writer.write(batch)
            except Exception as error:
                self._queue(batch, newest=False)
                if self._file.failed(error):
                    return False
                raise
            self._file.attempt, self.place = batch.attempt, (writer.path, writer.number)
        with self._pending_lock:
            if self._pending is None:
                self.written.set()
        self._guard.status.available()
        if writer.over_limit:
            self._guard.status.say_once(
                "limit", f"{writer.path} is above store_megabytes: incidents are never dropped."
            )
        return not self._file.is_displaced()

    def _write_files(self, batch: Batch, folder: Path) -> None:
        """One that fails is not tried again, so that it cannot hold up the run's figures."""
        files, batch.files = batch.files, {}
        for name, content in files.items():
            try:
                write_batch(folder, name, content, batch.attempt.rank, self.room_for_batches)
            except OSError as error:
                self._guard.status.say_once("batch", f"a batch could not be saved: {error.strerror}.")

    def _trouble(self, cause: str) -> None:
        self._guard.errors += 1
        message = f"the run cannot be stored in {self._file.folder} for now, and training goes on: {cause}."
        self._guard.status.unavailable("unwritable", message)


def _is_read_only(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_READONLY


def _before_fork() -> None:
    """A child that uses SQLite would hang on a mutex that was held at the fork."""
    for store_thread in list(_store_threads):
        since = store_thread._busy_since
        hung = since is not None and time.monotonic() - since > _FORK_WAIT
        store_thread._held_for_fork = not hung and store_thread._busy.acquire(timeout=_FORK_WAIT)


def _in_parent() -> None:
    for store_thread in list(_store_threads):
        if store_thread._held_for_fork:
            store_thread._held_for_fork = False
            store_thread._busy.release()


def _in_child() -> None:
    for store_thread in list(_store_threads):
        if store_thread._file.writer is not None:  # closing it here would roll back the parent's transaction
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(store_thread._file.writer.db))
    _store_threads.clear()
    _left.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
