"""Opens a rank's file for reading, in a way that changes no file.

SQLite undoes a write whose journal it finds without a lock. Some network file systems show a lock to one host only,
where that would undo a live write. So a reader never writes, and a journal is rolled back in a private copy.
"""

import os
import shutil
import sqlite3
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from gradlens_otel.history.store import schema
from gradlens_otel.history.store.place import version_of
from gradlens_otel.history.store.schema import StoreError

_LOCK_SECONDS = 5.0
_WRITE_SECONDS = 0.3  # a journal that is still there after this is not that of a usual write
_COPIED_BYTES = 2 << 30  # of all the copies that are kept, the newest aside


class Overtaken(StoreError):
    """The file changed during a read, which a lock prevents wherever it is seen."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} cannot be read just now: it is being written from another host.")


class _Copy:
    """A file without its unfinished write. It is deleted with this object."""

    def __init__(self, path: Path) -> None:
        self.versions = _versions(path)
        folder = tempfile.mkdtemp(prefix="gradlens-")
        weakref.finalize(self, _remove, folder, os.getpid())
        self.path = Path(folder, path.name)
        try:
            shutil.copyfile(path, self.path)
            shutil.copyfile(schema.journal_of(path.resolve()), schema.journal_of(self.path))
        finally:
            if _versions(path) != self.versions:
                raise Overtaken(path)
        with closing(schema.connect(self.path, "rw", _LOCK_SECONDS)) as db:
            schema.is_blank(db)
        self.size = self.path.stat().st_size


_copies: dict[Path, _Copy] = {}
_kept: ContextVar[tuple[Path, sqlite3.Connection] | None] = ContextVar("kept", default=None)


@contextmanager
def kept_open(path: Path) -> Iterator[None]:
    """Lets several reads share a connection, which costs more than a small read. No lock is held between them."""
    with ExitStack() as stack:
        with suppress(sqlite3.Error):  # the first read says why
            db = stack.enter_context(closing(schema.connect(path, "ro", _LOCK_SECONDS)))
            stack.callback(_kept.reset, _kept.set((path, db)))
        yield


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One transaction. Whatever goes wrong in it comes out as a `StoreError`."""
    try:
        with ExitStack() as stack:
            db, copy = _begin(path, stack)
            before = version_of(path)
            try:
                schema.check(db, path)
                yield db
            finally:
                if copy is None and version_of(path) != before:
                    raise Overtaken(path)
    except StoreError:
        raise
    except (sqlite3.Error, OSError, *schema.BAD_CONTENT) as error:
        what = "is damaged, or is not a stored run" if schema.is_damage(error) else "cannot be read"
        raise StoreError(f"{path} {what}: {error}.") from error


def _begin(path: Path, stack: ExitStack) -> tuple[sqlite3.Connection, _Copy | None]:
    copy = _copies.get(path)
    if copy is None or copy.versions != _versions(path) or not copy.path.exists():
        _copies.pop(path, None)
        deadline = time.monotonic() + _WRITE_SECONDS
        while True:
            try:
                return _connect(path, stack), None
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                    raise
                if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK and not _versions(path)[1]:
                    raise
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        copy = _Copy(path)
        while sum(one.size for one in list(_copies.values())) > _COPIED_BYTES:
            _copies.pop(next(iter(_copies)), None)
        _copies[path] = copy
    return _connect(copy.path, stack), copy


def _connect(path: Path, stack: ExitStack) -> sqlite3.Connection:
    with ExitStack() as unless_begun:
        if (kept := _kept.get()) and kept[0] == path:
            db = kept[1]
            unless_begun.callback(db.rollback)
        else:
            db = unless_begun.enter_context(closing(schema.connect(path, "ro", _LOCK_SECONDS)))
        db.execute("BEGIN")
        schema.is_blank(db)  # the first read takes the lock
        stack.push(unless_begun.pop_all())
    return db


def _versions(path: Path) -> tuple[object, object]:
    return version_of(path), version_of(schema.journal_of(path.resolve()))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
