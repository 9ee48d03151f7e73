"""Blocks: many small ones become one, and old ones, or more than a reader can hold, are thinned."""

import hashlib
import json
import math
import sqlite3
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile

from gradlens_otel.history.store.schema import LOOSE, SEALED, STEPS, Columns
from gradlens_otel.history.store.tables import (
    StepTable,
    extreme_rows,
    joined,
    layer_outline,
    packed,
    unpacked,
)

_MOST_LOOSE = 64  # blocks of a series that wait to be joined
_ENOUGH_CELLS = 8192  # for a block to be sealed
_MOST_CELLS = 65536
_OUTLINE_STEPS, _OUTLINE_SAMPLES = 256, 32  # rows to a bucket
_THINNED_TOGETHER = 4
# From this level on, a block is taken only with neighbours, so that thinning comes to an end.
_THINNED_ALONE = 3
_MONOTONIC = ("time", "mark")  # their extremes say nothing


class Blocks:
    """Lasts for one transaction, so that a rollback leaves nothing stale."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._columns = Columns(db)  # of the blocks that were taken out

    def text(self, content: object) -> int:
        """The id of some JSON, which is stored once however often it is used."""
        text = json.dumps(content)
        digest = hashlib.sha256(text.encode()).digest()[:16]
        if found := self._db.execute("SELECT id FROM texts WHERE digest = ?", (digest,)).fetchone():
            return int(found[0])
        return self._db.execute("INSERT INTO texts VALUES (NULL, ?, ?)", (digest, text)).lastrowid or 0

    def append(self, attempt: int, series: str, table: StepTable) -> None:
        loose = self._db.execute(
            "SELECT id, rows FROM blocks WHERE series = ? AND attempt = ? AND level = ? ORDER BY id",
            (series, attempt, LOOSE),
        ).fetchall()
        width = len(table.columns) + 1
        if len(loose) < _MOST_LOOSE and (len(table.steps) + sum(n for _, n in loose)) * width < _ENOUGH_CELLS:
            self._insert(None, attempt, series, table, LOOSE)
            return
        table = joined([*self._taken([block for block, _ in loose]), table])
        for piece in table.pieces(max(_MOST_CELLS // width, 2 * _OUTLINE_SAMPLES)):
            self._insert(None, attempt, series, piece, SEALED)
        self._drop_unused_names()

    def thin(self, steps: bool) -> bool:
        """Thin the oldest blocks of the level that takes most room: of the whole-model figures, or the layers'."""
        db = self._db
        series_is = "series = ?" if steps else "series != ?"
        candidates = db.execute(
            f"SELECT min(id), attempt, series, level FROM blocks WHERE {series_is} "
            "GROUP BY series, attempt, level HAVING count(*) > 1 OR level < ? "
            "ORDER BY level < 0, sum(length(data)) * (1 + (level > 0)) DESC",
            (STEPS, _THINNED_ALONE),
        ).fetchall()
        if not candidates:
            return False
        newest = db.execute(  # the latest steps are the last to go
            "SELECT max(id) FROM blocks WHERE series = ? AND level = ?", (STEPS, SEALED)
        ).fetchone()[0]
        first, attempt, series, level = min(candidates, key=lambda one: (one[3] == LOOSE, one[0] == newest))
        following = db.execute(
            "SELECT id, level FROM blocks WHERE series = ? AND attempt = ? AND id >= ? ORDER BY id LIMIT ?",
            (series, attempt, first, _MOST_LOOSE + 1 if level == LOOSE else _THINNED_TOGETHER),
        ).fetchall()
        following = [*following[:1], *takewhile(lambda one: one[0] != newest, following[1:])]
        table = joined(self._taken([block for block, _ in following]))
        thinned = outline_of(series, table, 16 * (len(table.columns) if steps else 1))
        self._insert(first, attempt, series, thinned, max(SEALED, *(other for _, other in following)) + 1)
        self._drop_unused_names()
        return True

    def _taken(self, ids: Sequence[int]) -> list[StepTable]:
        tables = []
        for block in ids:
            query = "SELECT columns, data FROM blocks WHERE id = ?"
            columns, data = self._db.execute(query, (block,)).fetchone()
            self._db.execute("DELETE FROM blocks WHERE id = ?", (block,))
            tables.append(unpacked(self._columns[columns], data))
        return tables

    def _drop_unused_names(self) -> None:
        """A run whose metrics take turns has another list of columns in nearly every block."""
        self._db.executemany(
            "DELETE FROM texts WHERE id = :id AND NOT EXISTS (SELECT 1 FROM blocks WHERE columns = :id) "
            "AND id NOT IN (SELECT columns FROM recordings UNION SELECT modules FROM attempts)",
            [{"id": key} for key in self._columns],
        )
        self._columns.clear()

    def _insert(self, block: int | None, attempt: int, series: str, table: StepTable, level: int) -> None:
        bucket, outline = _OUTLINE_STEPS if series == STEPS else _OUTLINE_SAMPLES, None
        if series == STEPS and level == SEALED:
            table = table.without_empty_columns()
        if level == SEALED and len(table.steps) > bucket // 4:
            extremes = outline_of(series, table, bucket)
            # Among hundreds of metrics, nearly every row is the extreme of one.
            outline = packed(extremes) if 2 * len(extremes.steps) <= len(table.steps) else None
        span = (table.steps.min(), table.steps.max(), len(table.steps))
        self._db.execute(
            "INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (block, attempt, series, self.text(table.columns), *span, level, outline, packed(table)),
        )


def outline_of(series: str, table: StepTable, bucket: int) -> StepTable:
    """The extreme rows of each `bucket` rows."""
    if series != STEPS:
        return table.rows(layer_outline(table.values, bucket))
    figures = table.only(name for name in table.columns if name not in _MONOTONIC)
    return table.rows(extreme_rows(figures.values, bucket))


def gathered(
    series: str, blocks: Iterable[tuple[int, StepTable]], rows: float, most_rows: float
) -> StepTable:
    """Joins blocks, each of which stands for some of the `rows`, and thins them as they come to their share."""
    done: list[StepTable] = []
    waiting: list[StepTable] = []
    held = stood_for = 0
    for block in chain(blocks, [None]):
        if block is not None:
            waiting.append(block[1])
            held, stood_for = held + len(block[1].steps), stood_for + block[0]
        if rows > most_rows and waiting and (block is None or held >= most_rows / 8):
            table, share = joined(waiting), max(1.0, most_rows * stood_for / rows)
            picks = 2 * (max(1, len(table.columns)) if series == STEPS else 1)  # from each bucket
            done.append(outline_of(series, table, math.ceil(picks * held / share)) if held > share else table)
            waiting, held, stood_for = [], 0, 0
    return joined(done + waiting)
