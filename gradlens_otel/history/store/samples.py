"""Between samples and the store's columns."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gradlens_otel.catalog import COLUMNS, FLAGS
from gradlens_otel.history.store.schema import METRIC
from gradlens_otel.history.store.tables import ABSENT, StepTable, measured
from gradlens_otel.records import Sample

_ROW = attrgetter("step", *COLUMNS.values())
_FLAGS = [list(COLUMNS).index(name) for name in FLAGS]


def table_of(samples: Sequence[Sample]) -> StepTable:
    cells = np.array(list(map(_ROW, samples)), object).reshape(len(samples), 1 + len(COLUMNS)).T
    cells[np.equal(cells, np.array(None))] = ABSENT
    values = cells[1:].astype(float)
    values[_FLAGS] = np.where(values[_FLAGS] == 0, ABSENT, 1.0)
    return StepTable(tuple(COLUMNS), cells[0].astype(float), values).without_empty_columns()


def samples_of(table: StepTable) -> Iterator[Sample]:
    metrics = [column for column in table.columns if column.startswith(METRIC)]
    table = table.only((*COLUMNS, *metrics))
    names = ["time" if column == "time" else COLUMNS.get(column, column) for column in table.columns]
    for part in table.pieces(4096):
        rows = zip(part.steps.tolist(), part.values.T.tolist(), measured(part.values).T.tolist(), strict=True)
        for step, values, present in rows:
            given: dict[str, Any] = {
                name: bool(value) if name in FLAGS else value
                for name, value, there in zip(names, values, present, strict=True)
                if there
            }
            custom = {name.removeprefix(METRIC): given.pop(name) for name in metrics if name in given}
            yield Sample(int(step), **given, custom=custom or None)
