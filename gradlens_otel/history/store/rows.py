"""A stored run as plain columns and rows."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, fields
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import Table, joined, measured
from gradlens_otel.records import Checkpoint, Incident

TABLES = ("steps", "layers", "incidents", "checkpoints")
_ALWAYS = ("loss", "grad_norm")

Columns = dict[str, NDArray[Any]]


def step_columns(reader: Reader, redone: bool, tags: Mapping[str, object]) -> Columns:
    """Figures are floats, in which what was not measured is `ABSENT`. Tags are objects."""
    parts = reader.parts(STEPS)
    table = joined([part for _, part in parts])
    sizes = [len(part.steps) for _, part in parts]
    attempts = np.repeat(np.array([one.number for one, _ in parts], int), sizes)
    lost = table.steps >= np.repeat([reader.standing_until(one.number) for one, _ in parts], sizes)
    columns: Columns = {"step": table.steps.astype(np.int64)}
    columns |= {name: table.column(name) for name in (*_ALWAYS, *table.columns) if name != "mark"}
    columns["attempt"] = attempts
    if redone:
        columns["redone"] = lost
    labels = _tag_columns(reader, table, attempts)
    chosen = np.ones(len(lost), bool) if redone else ~lost
    for name, value in tags.items():
        if (column := labels.get(f"tag.{name}")) is None:
            known = ", ".join(label.removeprefix("tag.") for label in labels) or "none"
            raise ValueError(f"No step is marked with {name!r}. The run's tags: {known}.")
        chosen &= np.array([str(one) == str(value) or one == value for one in column], bool)
    everything = chosen.all()
    return {name: column if everything else column[chosen] for name, column in (columns | labels).items()}


def rows_of(
    reader: Reader, table: str, redone: bool, tags: Mapping[str, object]
) -> tuple[list[str], Iterator[tuple[Any, ...]]]:
    if table not in TABLES:
        raise ValueError(f"There is no table {table!r}. The tables are {', '.join(TABLES)}.")
    if table == "steps":
        columns = step_columns(reader, redone, tags)
        return list(columns), _step_rows(columns)
    if table == "layers":
        steps = step_columns(reader, redone, tags)["step"] if tags else None
        return ["step", "figure", "layer", "value"], _layer_rows(reader, redone, steps)
    if table == "incidents":
        return [one.name for one in fields(Incident)], (astuple(one.incident) for one in reader.incidents())
    names = [one.name for one in fields(Checkpoint) if one.repr]
    return names, map(attrgetter(*names), reader.checkpoints())


def _tag_columns(reader: Reader, table: Table, attempts: NDArray[Any]) -> Columns:
    marks = reader.marks()
    if not marks:
        return {}
    places = {(mark.attempt, float(mark.number)): place for place, mark in enumerate(marks)}
    keys = zip(attempts.tolist(), table.column("mark").tolist(), strict=True)
    rows = np.array([places.get(key, -1) for key in keys], np.intp)
    names = dict.fromkeys(name for mark in marks for name in mark.tags)
    return {
        f"tag.{name}": np.array([*(mark.tags.get(name) for mark in marks), None], object)[rows]
        for name in names
    }


def _step_rows(columns: Columns) -> Iterator[tuple[Any, ...]]:
    for start in range(0, len(columns["step"]), 4096):
        parts = (column[start : start + 4096] for column in columns.values())
        cells = (
            np.where(measured(one), one.astype(object), np.array(None)) if one.dtype == float else one
            for one in parts
        )
        yield from zip(*(one.tolist() for one in cells), strict=True)


def _layer_rows(reader: Reader, redone: bool, steps: NDArray[Any] | None) -> Iterator[tuple[Any, ...]]:
    for figure in reader.figures():
        table = joined([part for _, part in reader.parts(figure)]) if redone else reader.standing(figure)
        table = table if steps is None else table.rows(np.isin(table.steps, steps))
        for step, values in zip(table.steps.tolist(), table.values.T, strict=True):
            for place in np.flatnonzero(measured(values)).tolist():
                yield int(step), figure, table.columns[place], values.item(place)
