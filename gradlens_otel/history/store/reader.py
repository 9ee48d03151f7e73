"""Reads one rank's file. It holds no handle between calls, so that the run may go on writing."""

import json
import math
import re
import shutil
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from gradlens_otel.history.store import schema
from gradlens_otel.history.store.batch import Attempt, Facts, Module, Past
from gradlens_otel.history.store.schema import SEALED, STEPS, Columns, StoreError
from gradlens_otel.history.store.tables import Table, joined, unpacked
from gradlens_otel.records import Checkpoint, Incident

T = TypeVar("T", Attempt, Incident, Checkpoint)

SILENT_SECONDS = 60  # after which a run that still says `running` counts as lost
_RANK_FILE = re.compile(r"rank-(\d+)\.sqlite", re.ASCII)


class StoredIncident(NamedTuple):
    attempt: int
    incident: Incident
    facts: Facts


class Mark(NamedTuple):
    attempt: int
    number: int
    step: int  # the first that it labels
    tags: dict[str, Any]


def rank_files(folder: Path) -> dict[int, Path]:
    found = {int(match[1]): file for file in folder.iterdir() if (match := _RANK_FILE.fullmatch(file.name))}
    return dict(sorted(found.items()))


def runs_in(folder: Path) -> list[str]:
    """The names of the runs that a folder holds."""
    try:
        return sorted(file.parent.name for file in folder.glob("*/rank-0.sqlite"))
    except OSError:
        return []


def is_stored(path: Path) -> bool:
    """Whether a path names a stored run, as against another program's log."""
    try:
        return bool(rank_files(path)) if path.is_dir() else path.suffix == ".sqlite"
    except OSError:
        return False


def locate(path: Path, rank: int | None = None) -> Path:
    """The file of a rank, by default the lowest, from a run's folder or from the file itself."""
    try:
        if not path.is_dir():
            if not path.exists():
                usual = Path("gradlens-runs") / path
                hint = f" Did you mean {usual}?" if usual.is_dir() else ""
                raise StoreError(f"{path}: there is no such run.{hint}")
            if rank is None:
                return path
            path = path.parent
        if not (files := rank_files(path)):
            runs = runs_in(path)
            hint = f" Name one of the runs in it, such as {path / runs[-1]}." if runs else ""
            raise StoreError(f"{path} holds no rank-N.sqlite, so it is not a run's folder.{hint}")
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}.") from None
    if rank is not None and rank not in files:
        raise StoreError(f"{path} has no rank {rank}. Its ranks go from {min(files)} to {max(files)}.")
    return files[min(files) if rank is None else rank]


class Reader:
    """One attempt and those that it resumes. By default that is the last attempt that made a step."""

    def __init__(self, path: Path, attempt: int | None = None) -> None:
        self.path = path
        with self._reading() as db:
            rows = db.execute("SELECT id, record FROM attempts ORDER BY id").fetchall()
            by_number = {number: replace(_record(Attempt, text), number=number) for number, text in rows}
            if not by_number:
                raise StoreError(f"{path} is empty: nothing has been stored in it.")
            for number, one in by_number.items():
                silent = number != max(by_number) or time.time() - one.updated > SILENT_SECONDS
                if one.state == "running" and silent:
                    by_number[number] = replace(one, state="lost")
            self.attempts = list(by_number.values())
            if attempt is None:
                attempt = max(by_number, key=lambda number: (by_number[number].last_step is not None, number))
            if attempt not in by_number:
                raise StoreError(
                    f"{path} has no attempt {attempt}. Its attempts go from 1 to {max(by_number)}."
                )
            self.attempt = by_number[attempt]
            self.course = [self.attempt]  # oldest first
            while (before := self.course[0].continues or 0) in by_number and before < self.course[0].number:
                self.course.insert(0, by_number[before])
        self._ours = f"attempt IN ({', '.join(str(one.number) for one in self.course)})"

    def standing_until(self, attempt: int) -> float:
        """The step from which later attempts did an attempt's work again."""
        until = math.inf
        for later in (one for one in self.course if one.number > attempt):
            if not later.counts_on:
                break
            until = min(until, math.inf if later.first_step is None else later.first_step)
        return until

    def parts(
        self,
        series: str,
        columns: Sequence[str] | None = None,
        span: tuple[float, float] = (-math.inf, math.inf),
        most_rows: float = math.inf,
        thinned: bool = True,
    ) -> list[tuple[Attempt, Table]]:
        """A series, by attempt. Beyond `most_rows`, it holds the extremes only."""
        where = "series = ? AND attempt = ? AND last_step >= ? AND first_step <= ?"
        where += "" if thinned else f" AND level <= {SEALED}"
        parts = []
        with self._reading() as db:
            names, keys = Columns(db), [(series, one.number, *span) for one in self.course]
            rows = sum(
                db.execute(f"SELECT total(rows) FROM blocks WHERE {where}", key).fetchone()[0] for key in keys
            )
            content = "coalesce(outline, data)" if rows > most_rows else "data"
            chosen = f"SELECT id FROM blocks WHERE {where}"
            query = f"SELECT columns, {content} FROM blocks WHERE id IN ({chosen}) ORDER BY id"
            for attempt, key in zip(self.course, keys, strict=True):
                tables = (unpacked(names[name_id], blob) for name_id, blob in db.execute(query, key))
                table = joined([one if columns is None else one.only(columns) for one in tables])
                inside = (table.steps >= span[0]) & (table.steps <= span[1])
                if inside.any():
                    parts.append((attempt, table if inside.all() else table.rows(inside)))
        return parts

    def standing(self, series: str, *arguments: Any, **options: Any) -> Table:
        """The same as one table, without the steps that were done again."""
        parts = self.parts(series, *arguments, **options)
        return joined([table.rows(table.steps < self.standing_until(one.number)) for one, table in parts])

    def figures(self) -> list[str]:
        """The series that hold a figure for each layer."""
        with self._reading() as db:
            found = db.execute(f"SELECT DISTINCT series FROM blocks WHERE {self._ours} ORDER BY 1")
            return [str(series) for (series,) in found if series != STEPS]

    def thinned_until(self) -> int | None:
        """The last step of the stretch whose whole-model figures are down to their extremes."""
        with self._reading() as db:
            query = f"SELECT max(last_step) FROM blocks WHERE series = ? AND {self._ours} AND level > ?"
            (step,) = db.execute(query, (STEPS, SEALED)).fetchone()
            return None if step is None else int(step)

    def incidents(self) -> list[StoredIncident]:
        ends = {one.number: one.last_step or 0 for one in self.course[:-1]}
        found = []
        with self._reading() as db:
            for attempt, record, facts in db.execute(
                f"SELECT attempt, record, facts FROM incidents WHERE {self._ours} ORDER BY attempt, number"
            ):
                incident, known = _record(Incident, record), dict(json.loads(facts))
                if incident.resolved_step is None and attempt in ends:
                    incident, known["restarted"] = replace(incident, resolved_step=ends[attempt]), True
                found.append(StoredIncident(attempt, incident, known))
        return found

    def recording(self, number: int) -> dict[str, Table]:
        with self._reading() as db:
            names = Columns(db)
            query = f"SELECT series, columns, data FROM recordings WHERE {self._ours} AND incident = ?"
            return {name: unpacked(names[key], blob) for name, key, blob in db.execute(query, (number,))}

    def checkpoints(self) -> list[Checkpoint]:
        with self._reading() as db:
            rows = db.execute(
                f"SELECT time, record FROM checkpoints WHERE {self._ours} ORDER BY time, attempt"
            )
            return list({saved: _record(Checkpoint, record) for saved, record in rows}.values())

    def marks(self) -> list[Mark]:
        with self._reading() as db:
            rows = db.execute(
                f"SELECT attempt, number, step, tags FROM marks WHERE {self._ours} ORDER BY 1, 2"
            )
            return [
                Mark(attempt, number, int(step), dict(json.loads(tags)))
                for attempt, number, step, tags in rows
            ]

    def modules(self) -> list[Module]:
        with self._reading() as db:
            query = "SELECT content FROM texts JOIN attempts ON modules = texts.id WHERE attempts.id = ?"
            (content,) = db.execute(query, (self.attempt.number,)).fetchone()
            return [
                Module(str(name), str(kind), int(a), int(b)) for name, kind, a, b, *_ in json.loads(content)
            ]

    def past(self) -> Past | None:
        with self._reading() as db:
            found = db.execute(
                "SELECT content FROM baselines WHERE attempt = ?", (self.attempt.number,)
            ).fetchone()
            if not found or (first := self.course[0].first_step) is None:
                return None
            baselines = dict(json.loads(found[0]))
            since = int(baselines["step"]) + 1
        parts = self.parts(STEPS, ("loss", "learning_rate", "step_seconds"), (since, math.inf))
        later = joined([table for one, table in parts if one is self.attempt])
        incidents = [one.incident for one in self.incidents()]
        return Past(self.attempt, first, self.course[0].started, baselines, later, incidents)

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with ExitStack() as stack:
                try:
                    db = self._begin(self.path, stack)
                except sqlite3.OperationalError:
                    # A killed run left a journal to roll back, and the folder is read-only.
                    if not (journal := Path(f"{self.path}-journal")).exists() or _is_locked():
                        raise
                    folder = stack.enter_context(tempfile.TemporaryDirectory())
                    shutil.copyfile(journal, Path(folder, journal.name))
                    db = self._begin(shutil.copyfile(self.path, Path(folder, self.path.name)), stack)
                yield db
        except StoreError:
            raise
        except (
            sqlite3.Error,
            OSError,
            ValueError,
            TypeError,
            LookupError,
            ArithmeticError,
            RecursionError,
        ) as error:
            what = "is damaged, or is not a stored run" if schema.is_damage(error) else "cannot be read"
            raise StoreError(f"{self.path} {what}: {error}.") from error

    def _begin(self, path: Path, stack: ExitStack) -> sqlite3.Connection:
        # Opened for writing where that is allowed, since only then does SQLite undo a write that was cut short.
        db = stack.enter_context(closing(schema.connect(path, "rw", timeout=5.0)))
        db.execute("PRAGMA query_only = ON")
        db.execute("BEGIN")
        schema.check(db, self.path)
        return db


def _is_locked() -> bool:
    return getattr(sys.exception(), "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _record(kind: type[T], text: str) -> T:
    """Fields that a later release of the same format adds are left out."""
    content = dict(json.loads(text))
    for field in fields(kind):
        if field.name in content and not _fits(content[field.name], field.type):
            raise ValueError(f"{field.name} cannot be {content[field.name]!r}")
    return kind(**{field.name: content[field.name] for field in fields(kind) if field.name in content})


def _fits(value: object, annotation: Any) -> bool:
    options = get_args(annotation) or (annotation,)
    if all(isinstance(option, str) for option in options):
        return isinstance(value, str)
    return isinstance(value, (*options, int) if float in options else options)
