"""A stored run as plain columns and rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, fields
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import StepTable, joined, measured
from gradlens_otel.records import Checkpoint, Incident

TABLES = ("steps", "layers", "incidents", "checkpoints")
_ALWAYS = ("loss", "grad_norm")

Columns = dict[str, NDArray[Any]]


def step_columns(
    reader: Reader, redone: bool, tags: Mapping[str, object], figures: Sequence[str] | None = None
) -> Columns:
    """Figures are floats, in which what was not measured is `ABSENT`. Tags are objects."""
    parts = reader.parts(STEPS, None if figures is None else (*figures, "mark"))
    return _Steps(reader, redone, tags).columns(parts)


def rows_of(
    reader: Reader, table: str, redone: bool, tags: Mapping[str, object]
) -> tuple[list[str], Iterator[tuple[Any, ...]]]:
    if table not in TABLES:
        raise ValueError(f"There is no table {table!r}. The tables are {', '.join(TABLES)}.")
    if table == "steps":
        pieces = reader.pieces(STEPS)  # first, so that a live run has no name in them that the header lacks
        steps, figures = _Steps(reader, redone, tags), tuple(reader.columns(STEPS))
        no_rows = StepTable(figures, np.empty(0), np.empty((len(figures), 0)))
        header = list(steps.columns([(reader.attempt, no_rows)]))
        return header, (row for piece in pieces for row in _step_rows(steps.columns([piece]), header))
    if table == "layers":
        marked = step_columns(reader, redone, tags, ())["step"] if tags else None
        return ["step", "figure", "layer", "value"], _layer_rows(reader, redone, marked)
    if table == "incidents":
        return [one.name for one in fields(Incident)], (astuple(one.incident) for one in reader.incidents())
    names = [one.name for one in fields(Checkpoint) if one.repr]
    return names, map(attrgetter(*names), reader.checkpoints())


class _Steps:
    """Chooses rows, and gives them their attempts and tags."""

    def __init__(self, reader: Reader, redone: bool, tags: Mapping[str, object]) -> None:
        self._reader, self._redone, marks = reader, redone, reader.marks()
        self._places = {(mark.attempt, float(mark.number)): place for place, mark in enumerate(marks)}
        # A value for each mark, and a last one for the steps that have none.
        self._tags = {
            name: np.array([*(mark.tags.get(name) for mark in marks), None], object)
            for name in dict.fromkeys(name for mark in marks for name in mark.tags)
        }
        self._wanted = np.ones(len(marks) + 1, bool)
        for name, value in tags.items():
            if name not in self._tags:
                known = ", ".join(self._tags) or "none"
                raise ValueError(f"No step is marked with {name!r}. The run's tags: {known}.")
            self._wanted &= [str(one) == str(value) or one == value for one in self._tags[name]]

    def columns(self, parts: Sequence[tuple[Attempt, StepTable]]) -> Columns:
        table = joined([part for _, part in parts])
        sizes = [len(part.steps) for _, part in parts]
        attempts = np.repeat(np.array([one.number for one, _ in parts], int), sizes)
        lost = table.steps >= np.repeat([self._reader.redone_from(one.number) for one, _ in parts], sizes)
        columns: Columns = {"step": table.steps.astype(np.int64)}
        columns |= {name: table.column(name) for name in (*_ALWAYS, *table.columns) if name != "mark"}
        columns["attempt"] = attempts
        if self._redone:
            columns["redone"] = lost
        chosen = ~lost | self._redone
        if self._places:
            keys = zip(attempts.tolist(), table.column("mark").tolist(), strict=True)
            marks = np.array([self._places.get(key, -1) for key in keys], np.intp)
            columns |= {f"tag.{name}": values[marks] for name, values in self._tags.items()}
            chosen &= self._wanted[marks]
        return columns if chosen.all() else {name: column[chosen] for name, column in columns.items()}


def _step_rows(columns: Columns, header: list[str]) -> Iterator[tuple[Any, ...]]:
    cells = {
        name: np.where(measured(one), one.astype(object), np.array(None)) if one.dtype == float else one
        for name, one in columns.items()
    }
    nothing = [None] * len(columns["step"])
    return zip(*(cells[name].tolist() if name in cells else nothing for name in header), strict=True)


def _layer_rows(reader: Reader, redone: bool, steps: NDArray[Any] | None) -> Iterator[tuple[Any, ...]]:
    for figure in reader.figures():
        table = joined([part for _, part in reader.parts(figure)]) if redone else reader.not_redone(figure)
        table = table if steps is None else table.rows(np.isin(table.steps, steps))
        for step, values in zip(table.steps.tolist(), table.values.T, strict=True):
            for place in np.flatnonzero(measured(values)).tolist():
                yield int(step), figure, table.columns[place], values.item(place)
