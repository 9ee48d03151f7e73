"""Between the detectors' samples and the store's columns."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradlens_otel.history.store.tables import ABSENT, Table, measured
from gradlens_otel.records import Sample

# Each column, with its field of `Sample`.
_NUMBERS = {
    "loss": "loss",
    "grad_norm": "gradient_norm",
    "learning_rate": "learning_rate",
    "step_seconds": "step_seconds",
    "gradient_cosine": "gradient_cosine",
    "loss_scale": "loss_scale",
    "host_memory_bytes": "host_memory_bytes",
    "device_memory_bytes": "device_memory_bytes",
}
_FLAGS = ("skipped", "nonfinite_weights", "gradients_kept")  # 1, or absent


def table_of(samples: Sequence[Sample]) -> Table:
    numbers = [[getattr(sample, name) for sample in samples] for name in _NUMBERS.values()]
    flags = [[getattr(sample, name) or None for sample in samples] for name in _FLAGS]
    values = np.array(
        [[ABSENT if value is None else value for value in row] for row in numbers + flags], float
    )
    steps = np.array([sample.step for sample in samples], float)
    return Table((*_NUMBERS, *_FLAGS), steps, values).without_empty_columns()


def samples_of(table: Table) -> Iterator[Sample]:
    fields = _NUMBERS | {name: name for name in (*_FLAGS, "time")}
    table = table.only(fields)
    names = [fields[column] for column in table.columns]
    for start in range(0, len(table.steps), 4096):
        part = table.rows(slice(start, start + 4096))
        rows = zip(part.steps.tolist(), part.values.T.tolist(), measured(part.values).T.tolist(), strict=True)
        for step, values, present in rows:
            given: dict[str, Any] = {
                name: bool(value) if name in _FLAGS else value
                for name, value, there in zip(names, values, present, strict=True)
                if there
            }
            yield Sample(int(step), **given)
