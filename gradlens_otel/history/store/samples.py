"""Between samples and the store's columns."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gradlens_otel.catalog import FIGURES
from gradlens_otel.catalog.parts import PART_COLUMNS
from gradlens_otel.history.store.schema import METRIC
from gradlens_otel.history.store.tables import ABSENT, StepTable, measured
from gradlens_otel.records import Sample

_PLACES = {column: place for place, column in enumerate(FIGURES)}
_ATTRIBUTES = {column: figure.attribute for column, figure in FIGURES.items() if figure.attribute}
_FLAGS = [column for column, figure in FIGURES.items() if figure.flag]
_ROW = attrgetter("step", *_ATTRIBUTES.values())


def table_of(samples: Sequence[Sample]) -> StepTable:
    cells = np.array(list(map(_ROW, samples)), object).reshape(len(samples), 1 + len(_ATTRIBUTES)).T
    cells[np.equal(cells, np.array(None))] = ABSENT
    values, flags = np.full((len(FIGURES), len(samples)), ABSENT), [_PLACES[column] for column in _FLAGS]
    values[[_PLACES[column] for column in _ATTRIBUTES]] = cells[1:].astype(float)
    for column in {column for sample in samples for column in sample.figures}:
        values[_PLACES[column]] = [sample.figures.get(column, ABSENT) for sample in samples]
    for part in PART_COLUMNS.keys() & set().union(*(sample.parts for sample in samples)):
        values[_PLACES[PART_COLUMNS[part]]] = [sample.parts.get(part, ABSENT) for sample in samples]
    values[flags] = np.where(values[flags] == 0, ABSENT, values[flags])
    return StepTable(tuple(FIGURES), cells[0].astype(float), values).without_empty_columns()


def samples_of(table: StepTable) -> Iterator[Sample]:
    metrics = [column for column in table.columns if column.startswith(METRIC)]
    table = table.only((*FIGURES, *metrics))
    others = [column for column in table.columns if column in FIGURES and column not in _ATTRIBUTES]
    names = ["time" if column == "time" else _ATTRIBUTES.get(column, column) for column in table.columns]
    for piece in table.pieces(4096):
        rows = zip(
            piece.steps.tolist(), piece.values.T.tolist(), measured(piece.values).T.tolist(), strict=True
        )
        for step, values, present in rows:
            given: dict[str, Any] = {
                name: bool(value) if name in _FLAGS else value
                for name, value, there in zip(names, values, present, strict=True)
                if there
            }
            custom = {name.removeprefix(METRIC): given.pop(name) for name in metrics if name in given}
            parts = {part: given.pop(column) for part, column in PART_COLUMNS.items() if column in given}
            figures = {name: given.pop(name) for name in others if name in given}
            yield Sample(int(step), **given, figures=figures, parts=parts, custom=custom or None)
