"""Which file a rank writes: it is claimed, opened, and found again when something has happened to it."""

import itertools
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from gradlens_otel.guard import Guard
from gradlens_otel.history.store import schema
from gradlens_otel.history.store.batch import Attempt, Module, Past
from gradlens_otel.history.store.claim import Claim
from gradlens_otel.history.store.entry import Entry, lineage
from gradlens_otel.history.store.place import folder_name, version_of
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.reading import Overtaken
from gradlens_otel.history.store.schema import NewerFormat
from gradlens_otel.history.store.writer import Writer
from gradlens_otel.paths import absolute

# Whoever replaces the file may not be done, so it is left alone until it has been still, within a limit.
_STILL_SECONDS, _MOST_SETTLING_SECONDS = 0.5, 3.0


class RankFile:
    """Every call but the first may block on the disk."""

    def __init__(
        self, directory: str, limit_bytes: float, attempt: Attempt, modules: Sequence[Module], guard: Guard
    ) -> None:
        self.past: Past | None = None
        self.earlier: list[Attempt] = []
        self.writer: Writer | None = None
        self.folder = Path(directory, folder_name(attempt.run))
        with suppress(OSError):  # `open` tries again, and tells
            self.folder = _anchored(self.folder)
        self.name = f"rank-{attempt.rank}.sqlite"
        self.attempt = attempt  # as it was last written
        self._limit, self._modules, self._guard = limit_bytes, modules, guard
        self._entry = Entry()
        self._claim: Claim | None = None
        self._path: Path | None = None  # the last that was claimed
        self._suspect = False
        self._change: tuple[float, float, object] | None = None  # when first and last seen, and as what

    def is_displaced(self) -> bool:
        return self.writer is not None and not self.writer.is_in_place()

    def open(self) -> Writer | None:
        """The writer of the file that is there now. None while that is being replaced."""
        if self.writer is not None:
            if self.is_displaced():
                if self._is_settling(self.writer.path):
                    return None
            elif not self._suspect and self._claim is not None and self._claim.holds():
                self._change = None
                return self.writer
        self._suspect = True
        writer = self._find()
        self._drop_writer()
        self.writer, self._suspect, self._change = writer, False, None
        return writer

    def failed(self, error: Exception) -> bool:
        """After a write that raised. True if that is dealt with, and needs no warning."""
        self._suspect = True  # a connection can stay broken, as on a mount that was made anew
        if self.is_displaced():
            return True
        if self.writer is None or not schema.is_damage(error):
            return False
        self._set_aside(self.writer.path, error)
        self._drop_writer()
        return True

    def close(self) -> None:
        self._drop_writer()
        self._release()

    def _is_settling(self, path: Path) -> bool:
        now, version = time.monotonic(), version_of(path)
        first, last, seen = self._change or (now, now, version)
        self._change = (first, last := last if seen == version else now, version)
        return now < min(last + _STILL_SECONDS, first + _MOST_SETTLING_SECONDS)

    def _find(self) -> Writer:
        usual = self.folder = _anchored(self.folder)
        others = (usual.with_name(f"{usual.name}~{count}") for count in itertools.count(2))
        why = ""
        for folder in itertools.chain([self._path.parent if self._path else usual], others):
            try:
                writer = self._continue(self._claimed(folder / self.name))
                break
            except BlockingIOError:
                why = why or "another run is writing"
            except NewerFormat:
                self._release()
                why = why or "a newer release wrote"
        if why:
            self._guard.status.say_once("twin", f"{why} {usual}, so this one is stored in {folder}.")
        return writer

    def _claimed(self, path: Path) -> Path:
        if not path.exists():
            self._drop_writer()  # a deleted file keeps its room on the disk while it is open
        if self._claim is None or not self._claim.holds():
            self._release()
            path.parent.mkdir(parents=True, exist_ok=True)
            self._claim, self._path = Claim(path), path
        return path

    def _continue(self, path: Path) -> Writer:
        if path.exists():  # one that was deleted stays so, and what follows is still worth keeping
            try:
                self._take_over(path)
                return Writer(path, self._limit, self.attempt, self._modules, self._entry)
            except (NewerFormat, Overtaken):
                raise
            except Exception as error:
                if not schema.is_damage(error.__cause__ if isinstance(error.__cause__, Exception) else error):
                    raise
                displaced = self.is_displaced()
                self._set_aside(path, error)
            if displaced:
                self._restore(path, [])
        return Writer(path, self._limit, self.attempt, self._modules, self._entry)

    def _take_over(self, path: Path) -> None:
        # Unlike a reader's, this connection undoes a write that was cut short.
        with closing(schema.connect(path, "rw", timeout=1.0)) as db:
            if not (blank := schema.is_blank(db)):
                schema.check(db, path)
            attempts = [] if blank else lineage(db)
        if attempts and not self._entry.made:
            reader = Reader(path)
            # This process holds the claim, so one that still seems to run is gone.
            self.earlier = [
                replace(one, state="lost") if one.state == "running" else one for one in reader.attempts
            ]
            self.past = reader.past()
        self._restore(path, attempts)

    def _restore(self, path: Path, attempts: list[object]) -> None:
        """A copy lacks what was written since it was made. The file that it replaced is still open, and has all."""
        if self.writer is None or self.writer.is_in_place():
            return
        whole = path.with_name(f".{path.stem}.restoring")
        # If this fails, the run goes on in the copy as it is.
        with suppress(sqlite3.Error, OSError, ValueError):
            if lineage(self.writer.db)[: len(attempts)] == attempts:
                try:
                    whole.unlink(missing_ok=True)
                    with closing(schema.connect(whole, "rwc", timeout=1.0)) as db:
                        db.execute("PRAGMA journal_mode = OFF")
                        self.writer.db.backup(db)
                    whole.replace(path)
                finally:
                    whole.unlink(missing_ok=True)

    def _set_aside(self, path: Path, error: Exception) -> None:
        aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
        path.rename(aside)
        with suppress(FileNotFoundError):
            schema.journal_of(path).rename(schema.journal_of(aside))
        self._guard.status.say_once(
            "damaged", f"a damaged run store is now {aside}, and a new one begins. {error}"
        )

    def _drop_writer(self) -> None:
        writer, self.writer = self.writer, None
        if writer is not None:
            with suppress(sqlite3.Error):
                writer.close()

    def _release(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release()


def _anchored(folder: Path) -> Path:
    return Path(os.path.normpath(absolute(str(folder))))
