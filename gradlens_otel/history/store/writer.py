"""Writes one rank's file. Every call here may block on the disk."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from gradlens_otel.history.store import schema
from gradlens_otel.history.store.batch import Attempt, Batch, Module
from gradlens_otel.history.store.blocks import Blocks
from gradlens_otel.history.store.entry import Entry
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import StepTable, packed

# Of the limit: thinning begins at one and ends at the other. The rest is the journal's, which grows with their gap.
_FULL, _ROOMY = 0.67, 0.65
_PIECE = 0.02  # of the limit, in one transaction
_LEFT_ALONE = 0.12  # of the limit: layer detail and recordings shrink to this before any step is thinned


class Writer:
    def __init__(
        self,
        path: Path,
        limit_bytes: float,
        attempt: Attempt,
        modules: Sequence[Module],
        entry: Entry | None = None,
    ) -> None:
        """With the `entry` of an earlier writer, it goes on with that one's attempt if the file has it."""
        self.path = path
        self.over_limit = False
        self.number = 0
        self._limit, self._modules, self._entry = limit_bytes, modules, entry or Entry()
        self.db = db = schema.connect(path, "rwc", timeout=1.0)
        try:
            self._opened = path.stat()
            if schema.is_blank(db):
                db.executescript(
                    "PRAGMA auto_vacuum = INCREMENTAL; BEGIN;"
                    f"PRAGMA application_id = {schema.APPLICATION_ID}; {schema.TABLES} {schema.UPGRADE} COMMIT;"
                )
            schema.check(db, path)
            if self._one("PRAGMA user_version") < schema.VERSION:
                db.executescript(f"BEGIN IMMEDIATE; {schema.UPGRADE} COMMIT;")
            db.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF; PRAGMA cache_size = -1000"
            )
            with self._transaction(attempt):
                pass
        except BaseException:
            db.close()
            raise

    def is_in_place(self) -> bool:
        """False once the file that is open has been moved, deleted or replaced."""
        try:
            return os.path.samestat(self._opened, self.path.stat())
        except OSError:
            return False

    def write(self, batch: Batch) -> None:
        """If this raises, `batch` holds what is still to be written."""
        self._write_backlog(batch)
        with self._transaction(batch.attempt) as blocks:
            for number, (incident, facts) in batch.incidents.items():
                self._put("incidents", number, json.dumps(vars(incident)), json.dumps(facts))
            for number, recording in batch.recordings.items():
                for series, table in recording.items():
                    self._put("recordings", number, series, blocks.text(table.columns), packed(table))
            for time, checkpoint in batch.checkpoints.items():
                self._put("checkpoints", time, json.dumps(vars(checkpoint)))
            if batch.baselines is not None:
                self.db.execute("DELETE FROM baselines")
                self._put("baselines", json.dumps(batch.baselines))
            self._put_figures(blocks, batch, len(batch.tables))

    def _write_backlog(self, batch: Batch) -> None:
        """A backlog, or a fast run's batch, goes in pieces, or it and its journal would pass the limit."""
        most = _PIECE * self._limit
        batch.tables[:] = [(series, piece) for series, table in batch.tables for piece in _cut(table, most)]
        while True:
            sizes = accumulate(table.values.nbytes for _, table in batch.tables)
            count = next((n for n, size in enumerate(sizes, 1) if size > most / 2), len(batch.tables))
            if count == len(batch.tables):
                return
            # The run does not read as ended until its last piece is in.
            with self._transaction(replace(batch.attempt, state="running")) as blocks:
                self._put_figures(blocks, batch, count)
            del batch.tables[:count], batch.marks[:]

    def _put_figures(self, blocks: Blocks, batch: Batch, count: int) -> None:
        """The first `count` tables and the marks. It comes last in a transaction, since it makes room."""
        for series, table in batch.tables[:count]:
            blocks.append(self.number, series, table)
        for number, step, tags in batch.marks:
            self._put("marks", number, float(step), json.dumps(tags))
        if self._used() > _FULL * self._limit:
            self._make_room(blocks)

    def close(self) -> None:
        self.db.close()

    @contextmanager
    def _transaction(self, attempt: Attempt) -> Iterator[Blocks]:
        self.db.execute("BEGIN IMMEDIATE")
        try:
            blocks = Blocks(self.db)
            self.number, made = self._entry.write(self.db, attempt, lambda: blocks.text(self._modules))
            yield blocks
            self._commit()
            self._entry.made = made
        except BaseException:
            with suppress(sqlite3.Error):
                self.db.execute("ROLLBACK")
            raise

    def _commit(self) -> None:
        try:
            self.db.execute("COMMIT")
        except sqlite3.OperationalError as error:
            # The last act is to delete the journal. If it went with its folder, all is written nonetheless.
            if error.sqlite_errorcode != sqlite3.SQLITE_IOERR_DELETE_NOENT:
                raise

    def _put(self, table: str, *values: object) -> None:
        self.db.execute(f"REPLACE INTO {table} VALUES (?{', ?' * len(values)})", (self.number, *values))

    def _one(self, query: str, *values: object) -> int:
        return int(self.db.execute(query, values).fetchone()[0] or 0)

    def _used(self) -> int:
        pages = self._one("PRAGMA page_count") - self._one("PRAGMA freelist_count")
        return pages * self._one("PRAGMA page_size")

    def _make_room(self, blocks: Blocks) -> None:
        # How each kind shrinks, and the size of its rows.
        kinds: tuple[tuple[Callable[[], bool], str, str], ...] = (
            (lambda: blocks.thin(steps=False), "length(data)", f"blocks WHERE series != '{STEPS}'"),
            (self._drop_recording, "length(data)", "recordings"),
            (lambda: self._drop_oldest("marks", "number", 20), "length(tags) + 20", "marks"),
            (lambda: self._drop_oldest("checkpoints", "time", 200), "length(record) + 20", "checkpoints"),
            (lambda: blocks.thin(steps=True), "length(data)", f"blocks WHERE series = '{STEPS}'"),
        )
        used = self._used()
        for left_alone in (_LEFT_ALONE * self._limit, 0):
            for shrink, size, rows in kinds:
                floor = used - self._one(f"SELECT sum({size}) FROM {rows}") + left_alone if left_alone else 0
                while used > max(_ROOMY * self._limit, floor) and shrink():
                    used = self._used()
        self.over_limit = used > self._limit
        # Free pages are used again, so the file is cut only when it is too large. Each call frees one.
        while self._one("PRAGMA page_count") * self._one("PRAGMA page_size") > max(_FULL * self._limit, used):
            pages = self._one("PRAGMA page_count")
            self.db.execute("PRAGMA incremental_vacuum(1)").fetchall()
            if self._one("PRAGMA page_count") == pages:
                break

    def _drop_recording(self) -> bool:
        oldest = "SELECT attempt, incident FROM recordings ORDER BY 1, 2 LIMIT 1"
        return self.db.execute(f"DELETE FROM recordings WHERE (attempt, incident) = ({oldest})").rowcount > 0

    def _drop_oldest(self, table: str, key: str, kept: int) -> bool:
        """A quarter of the rows beyond the last `kept`."""
        count = f"max(0, (SELECT count(*) - {kept} FROM {table}) / 4)"
        oldest = f"SELECT attempt, {key} FROM {table} ORDER BY 1, 2 LIMIT {count}"
        return self.db.execute(f"DELETE FROM {table} WHERE (attempt, {key}) IN ({oldest})").rowcount > 0


def _cut(table: StepTable, most_bytes: float) -> list[StepTable]:
    return table.pieces(max(1, int(most_bytes // (8 * (len(table.columns) + 1)))))
