"""Reads one rank's file. It holds no handle between calls, so that the run may go on writing."""

import functools
import json
import math
import re
import reprlib
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from socket import gethostname
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, get_args, get_origin

import numpy as np

from gradlens_otel.checkpoints.advice import is_outdated, shown, written
from gradlens_otel.checkpoints.file_state import as_they_are_now
from gradlens_otel.history.store.batch import Attempt, Module, Past
from gradlens_otel.history.store.blocks import gathered
from gradlens_otel.history.store.life import as_it_is_now
from gradlens_otel.history.store.reading import Overtaken, reading
from gradlens_otel.history.store.schema import SEALED, STEPS, Columns, StoreError
from gradlens_otel.history.store.tables import StepTable, joined, unpacked
from gradlens_otel.records import Checkpoint, Facts, Incident
from gradlens_otel.redaction import without_secrets

T = TypeVar("T", Attempt, Incident, Checkpoint)
P = ParamSpec("P")
R = TypeVar("R")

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


def _again_if_overtaken(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def read(*arguments: P.args, **options: P.kwargs) -> R:
        for _ in range(4):
            with suppress(Overtaken):
                return method(*arguments, **options)
        return method(*arguments, **options)

    return read


class Reader:
    """One attempt, by default the last, and those that it resumes.

    An attempt that has made no step has not yet said what it resumes, so it follows the last one that made a step.
    """

    @_again_if_overtaken
    def __init__(self, path: Path, attempt: int | None = None) -> None:
        self.path = path
        with reading(path) as db:
            rows = db.execute("SELECT id, record FROM attempts ORDER BY id").fetchall()
            by_number = {number: attempt_in(text, number) for number, text in rows}
            if not by_number:
                raise StoreError(f"{path} is empty: nothing has been stored in it.")
            last = max(by_number)
            for number, one in by_number.items():
                if one.state == "running":  # within the read, so that the run cannot store its end meanwhile
                    by_number[number] = (
                        as_it_is_now(one, path) if number == last else replace(one, state="lost")
                    )
        self.attempts = list(by_number.values())
        if attempt is not None and attempt not in by_number:
            raise StoreError(f"{path} has no attempt {attempt}. Its attempts go from 1 to {last}.")
        self.attempt = by_number[last if attempt is None else attempt]
        so_far = (one for one in reversed(self.attempts) if one.number <= self.attempt.number)
        # The attempt of the latest steps: this one, unless it has made none and an earlier one has.
        self.stepped = next((one for one in so_far if one.last_step is not None), self.attempt)
        self.chain = [self.stepped] if self.stepped is self.attempt else [self.stepped, self.attempt]
        while (before := self.chain[0].continues or 0) in by_number and before < self.chain[0].number:
            self.chain.insert(0, by_number[before])  # oldest first
        self._ours = f"attempt IN ({', '.join(str(one.number) for one in self.chain)})"

    def redone_from(self, attempt: int) -> float:
        """The step from which later attempts did an attempt's work again."""
        until = math.inf
        for later in (one for one in self.chain if one.number > attempt):
            if not later.counts_on:
                break
            until = min(until, math.inf if later.first_step is None else later.first_step)
        return until

    @_again_if_overtaken
    def parts(
        self,
        series: str,
        columns: Sequence[str] | None = None,
        span: tuple[float, float] = (-math.inf, math.inf),
        most_rows: float = math.inf,
        thinned: bool = True,
        marks: Sequence[Mark] | None = None,
    ) -> list[tuple[Attempt, StepTable]]:
        """A series, by attempt. Beyond `most_rows`, it holds the extremes only, and no more is ever in memory.

        `marks` keeps the steps that one of them labels.
        """
        where = "series = ? AND attempt = ? AND last_step >= ? AND first_step <= ?"
        where += "" if thinned else f" AND level <= {SEALED}"
        numbers: defaultdict[int, list[int]] = defaultdict(list)
        for mark in marks or ():
            numbers[mark.attempt].append(mark.number)

        def blocks(attempt: Attempt, wanted: Sequence[str] | None) -> Iterator[tuple[int, StepTable]]:
            """Each with the number of rows that it stands for."""
            chosen = f"SELECT id FROM blocks WHERE {where}"
            query = f"SELECT rows, columns, {content} FROM blocks WHERE id IN ({chosen}) ORDER BY id"
            for count, key, blob in db.execute(query, (series, attempt.number, *span)):
                table = unpacked(names[key], blob)
                kept = (table.steps >= span[0]) & (table.steps <= span[1])
                if marks is not None:
                    kept &= np.isin(table.column("mark"), numbers[attempt.number])
                if kept.any():
                    table = table if wanted is None else table.only(wanted)
                    yield int(count * kept.mean()), table if kept.all() else table.rows(kept)

        with reading(self.path) as db:
            names, query = Columns(db), f"SELECT total(rows) FROM blocks WHERE {where}"
            rows = sum(db.execute(query, (series, one.number, *span)).fetchone()[0] for one in self.chain)
            # An outline may hold none of a mark's steps, so it is the last resort.
            content = "coalesce(outline, data)" if rows > most_rows * (10 if marks else 1) else "data"
            if marks and rows > most_rows:
                rows = sum(count for one in self.chain for count, _ in blocks(one, ()))
            parts = [(one, gathered(series, blocks(one, columns), rows, most_rows)) for one in self.chain]
        return [(attempt, table) for attempt, table in parts if len(table.steps)]

    @_again_if_overtaken
    def pieces(self, series: str) -> Iterator[tuple[Attempt, StepTable]]:
        """All of a series, a block at a time. Until its turn, a block takes the room that it has on the disk."""
        found = []
        query = "SELECT columns, data FROM blocks WHERE id IN "
        query += "(SELECT id FROM blocks WHERE series = ? AND attempt = ?) ORDER BY id"
        with reading(self.path) as db:
            names = Columns(db)
            for attempt in self.chain:
                for key, blob in db.execute(query, (series, attempt.number)):
                    unpacked(names[key], blob)  # damage shows now, as a `StoreError`
                    found.append((attempt, names[key], blob))
        return ((attempt, unpacked(columns, blob)) for attempt, columns, blob in found)

    @_again_if_overtaken
    def columns(self, series: str) -> list[str]:
        """In the order in which they first came."""
        query = f"SELECT columns FROM blocks WHERE series = ? AND {self._ours} GROUP BY 1 ORDER BY min(id)"
        with reading(self.path) as db:
            names = Columns(db)
            return list({name: None for (key,) in db.execute(query, (series,)) for name in names[key]})

    def not_redone(self, series: str, *arguments: Any, **options: Any) -> StepTable:
        """The same as one table, without the steps that were done again."""
        parts = self.parts(series, *arguments, **options)
        return joined([table.rows(table.steps < self.redone_from(one.number)) for one, table in parts])

    @_again_if_overtaken
    def figures(self) -> list[str]:
        """The series that hold a figure for each layer."""
        with reading(self.path) as db:
            found = db.execute(f"SELECT DISTINCT series FROM blocks WHERE {self._ours} ORDER BY 1")
            return [str(series) for (series,) in found if series != STEPS]

    @_again_if_overtaken
    def thinned_until(self) -> int | None:
        """The last step of the stretch whose whole-model figures are down to their extremes."""
        with reading(self.path) as db:
            query = f"SELECT max(last_step) FROM blocks WHERE series = ? AND {self._ours} AND level > ?"
            (step,) = db.execute(query, (STEPS, SEALED)).fetchone()
            return None if step is None else int(step)

    @_again_if_overtaken
    def incidents(self) -> list[StoredIncident]:
        """One that was open as its attempt ended is over if a later attempt has made a step."""
        ends = {one.number: one.last_step or 0 for one in self.chain if one.number < self.stepped.number}
        found: dict[tuple[int, str, int], StoredIncident] = {}
        with reading(self.path) as db:
            shift = self._shift(db)
            for attempt, record, facts in db.execute(
                f"SELECT attempt, record, facts FROM incidents WHERE {self._ours} ORDER BY attempt, number"
            ):
                incident, known = _record(Incident, record), dict(json.loads(facts))
                if "summary" not in known:
                    known |= _facts_in(incident.message)
                if incident.resolved_step is None and attempt in ends:
                    incident, known["restarted"] = replace(incident, resolved_step=ends[attempt]), True
                if attempt > self.stepped.number:
                    incident = replace(incident, number=incident.number + shift)
                # A later attempt stores one again as it tells of its end, or names another checkpoint.
                if first := found.get(key := (incident.number, incident.kind, incident.step)):
                    attempt, known = first.attempt, {**first.facts, **known}
                    incident = replace(incident, resolved_step=first.incident.resolved_step)
                found[key] = StoredIncident(attempt, incident, known)
        return [
            StoredIncident(one.attempt, *self._advised_again(one.incident, one.facts))
            for one in found.values()
        ]

    def _advised_again(self, incident: Incident, facts: Facts) -> tuple[Incident, Facts]:
        """The checkpoint that it names may have been overwritten or deleted since."""
        if incident.checkpoint_path is None or not is_outdated(incident, self.saved):
            return incident, facts
        names = [(one.step, one.path) for one in self.saved]
        place = names.index((incident.checkpoint_step or 0, incident.checkpoint_path))
        return written(incident, facts, self.saved[: place + 1])

    @_again_if_overtaken
    def recording(self, number: int) -> dict[str, StepTable]:
        with reading(self.path) as db:
            names = Columns(db)
            rows = db.execute(
                f"SELECT series, columns, data FROM recordings WHERE {self._ours} "
                "AND incident + (attempt > ?) * ? = ?",
                (self.stepped.number, self._shift(db), number),
            )
            return {name: unpacked(names[key], blob) for name, key, blob in rows}

    def _shift(self, db: sqlite3.Connection) -> int:
        """Until its first step, an attempt counts its incidents from 1. Here they follow the earlier ones."""
        query = f"SELECT max(number) FROM incidents WHERE {self._ours} AND attempt <= ?"
        return int(db.execute(query, (self.stepped.number,)).fetchone()[0] or 0)

    def checkpoints(self) -> list[Checkpoint]:
        """In the order of saving. One whose file is lost by now is not healthy."""
        return shown(self.saved)

    @functools.cached_property
    def saved(self) -> list[Checkpoint]:
        """The same, with `healthy` as the run judged it."""
        return as_they_are_now(self.stored_checkpoints, same_host=self.stepped.host == gethostname())

    @functools.cached_property
    @_again_if_overtaken
    def stored_checkpoints(self) -> list[Checkpoint]:
        """A later attempt may store one again, to say that it is not healthy."""
        with reading(self.path) as db:
            rows = db.execute(f"SELECT record FROM checkpoints WHERE {self._ours} ORDER BY attempt, time")
            saved = (_record(Checkpoint, record) for (record,) in rows)
            return list({(one.time, one.step): one for one in saved}.values())

    @_again_if_overtaken
    def marks(self) -> list[Mark]:
        with reading(self.path) as db:
            rows = db.execute(
                f"SELECT attempt, number, step, tags FROM marks WHERE {self._ours} ORDER BY 1, 2"
            )
            return [
                Mark(attempt, number, int(step), dict(json.loads(tags)))
                for attempt, number, step, tags in rows
            ]

    @_again_if_overtaken
    def modules(self) -> list[Module]:
        with reading(self.path) as db:
            query = "SELECT content FROM texts JOIN attempts ON modules = texts.id WHERE attempts.id = ?"
            (content,) = db.execute(query, (self.stepped.number,)).fetchone()
            return [
                Module(str(name), str(kind), int(a), int(b)) for name, kind, a, b, *_ in json.loads(content)
            ]

    @_again_if_overtaken
    def past(self) -> Past | None:
        with reading(self.path) as db:
            found = db.execute(
                "SELECT content FROM baselines WHERE attempt = ?", (self.stepped.number,)
            ).fetchone()
            if not found or (first := self.chain[0].first_step) is None:
                return None
            baselines = dict(json.loads(found[0]))
            since = int(baselines["step"]) + 1
        parts = self.parts(STEPS, ("loss", "learning_rate", "step_seconds"), (since, math.inf))
        later = joined([table for one, table in parts if one is self.stepped])
        stored = [one for one in self.incidents() if one.attempt <= self.stepped.number]
        incidents, facts = (
            [one.incident for one in stored],
            {one.incident.number: one.facts for one in stored},
        )
        return Past(
            self.stepped, first, self.chain[0].started, baselines, later, incidents, facts, self.saved
        )


def _facts_in(message: str) -> dict[str, str]:
    """Release 0.1 stored no clues, only the message. These are its words, whatever ours become."""
    summary = re.split(r" (?:Last healthy checkpoint: |No healthy checkpoint|No checkpoint from)", message)[0]
    facts = {"summary": summary}
    if stall := re.fullmatch(r"(.*?, in phase (.+?))(?:, at (.+))?\.", summary, re.DOTALL):
        facts = {"summary": f"{stall[1]}.", "phase": stall[2], "location": stall[3] or ""}
    elif "zero_grad() is called" in summary or "but its learning rate" in summary:
        facts["symptom"] = "piling" if "zero_grad()" in summary else "rate"
    advice = re.sub(r" \(.*\)", "", message[len(summary) :], flags=re.DOTALL)
    return facts | {"redacted": facts["summary"] + advice}


def _record(kind: type[T], text: str) -> T:
    """Fields that a later release of the same format adds are left out."""
    content = dict(json.loads(text))
    for field in fields(kind):
        if field.name in content and not _test_for(cast(Any, field.type))(content[field.name]):
            raise ValueError(f"{field.name} cannot be {reprlib.repr(content[field.name])}")
    return kind(**{field.name: content[field.name] for field in fields(kind) if field.name in content})


@functools.cache
def _test_for(annotation: Any) -> Callable[[object], bool]:
    if get_origin(annotation) is dict:
        fits = _test_for(get_args(annotation)[1])
        return lambda value: isinstance(value, dict) and all(map(fits, value.values()))
    options = get_args(annotation) or (annotation,)
    if all(isinstance(option, str) for option in options):
        options = (str,)
    kinds = (*options, int) if float in options else options
    return lambda value: isinstance(value, kinds)


def attempt_in(text: str, number: int) -> Attempt:
    """An older release stored exceptions with their secrets, which must not reach a report."""
    found = _record(Attempt, text)
    return replace(
        found, number=number, error_message=found.error_message and without_secrets(found.error_message)
    )
