"""Cuts a run of any length down to what a screen can show, without losing a spike."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from gradlens_otel.catalog import FIGURES
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import METRIC, STEPS
from gradlens_otel.history.store.tables import ABSENT, StepTable, extreme_rows, measured, nonfinite
from gradlens_otel.records import Floats

Span = tuple[float, float]
EVERYTHING: Span = (-math.inf, math.inf)

MOST_ROWS = 100_000  # of whole-model figures; beyond that, only their extremes are read
MOST_SAMPLES = 2000  # the same for a figure of the layers
_CURVES = tuple(column for column, figure in FIGURES.items() if figure.drawn)
_UNITS = ("tokens", "samples")  # of throughput
_MOST_METRICS = 24


class Curve(NamedTuple):
    steps: Floats
    values: Floats
    redone: bool = False  # a later attempt did these steps again
    sparse: bool = False  # steps between these are left out, so a line through them would make values up


def cut_down(steps: Floats, values: Floats, points: int) -> tuple[Floats, Floats]:
    known = measured(values)
    steps, values = steps[known], values[known]
    if len(steps) <= points:
        return steps, values
    rows = extreme_rows(values[None], math.ceil(2 * len(steps) / points))
    return steps[rows], values[rows]


def curves(
    reader: Reader,
    span: Span = EVERYTHING,
    points: int = 2000,
    mark: str | None = None,
    most_metrics: int = _MOST_METRICS,
) -> dict[str, list[Curve]]:
    """The whole-model figures, each in a piece for every attempt. `mark` is like `epoch=3`."""
    metrics = [name for name in reader.columns(STEPS) if name.startswith(METRIC)]
    metrics.sort(key=str(objective_of(reader, metrics)).__ne__)
    drawn = (*_CURVES, *metrics[:most_metrics])
    marks = [one for one in reader.marks() if mark in labels(one.tags)] if mark else None
    parts = reader.parts(STEPS, (*drawn, *_UNITS), span, MOST_ROWS, marks=marks)
    total = sum(len(table.steps) for _, table in parts)
    found: dict[str, list[Curve]] = {}
    for attempt, table in parts:
        # Extremes lie at uneven distances, and a loop that logs every so many steps at even ones.
        outlined = not mark and len(np.unique(np.diff(table.steps))) > 8
        lost = table.steps >= reader.redone_from(attempt.number)
        for redone, piece in ((False, table.rows(~lost) if lost.any() else table), (True, table.rows(lost))):
            share = max(50, points * len(piece.steps) // total) if not mark else points
            for name, values in _figures(piece, drawn).items():
                steps, kept = cut_down(piece.steps, values, share)
                if len(steps):
                    sparse = outlined or len(steps) < int(measured(values).sum())
                    found.setdefault(name, []).append(Curve(steps, kept, redone, sparse))
    return found


def objective_of(reader: Reader, columns: Collection[str]) -> str | None:
    """The column of the metric by which the run is judged, which may be one of its named losses."""
    name = reader.stepped.objective
    return name and next((one for one in (METRIC + name, f"{METRIC}loss/{name}") if one in columns), None)


def throughput_of(found: dict[str, list[Curve]]) -> str:
    rates = (f"{unit}_per_second" for unit in _UNITS)
    return next((name for name in rates if name in found), "steps_per_second")


def labels(tags: dict[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in tags.items()]


def heat(table: StepTable, columns: int) -> StepTable:
    """Some of the rows, in step order, each whole: so every cell holds its own step's value.

    Each stretch gives the row that is furthest from usual, and other spikes are added as far as there is room.
    A value that was not finite becomes infinity, and one that was not measured NaN.
    """
    table = table.rows(np.argsort(table.steps, kind="stable"))
    values = np.where(nonfinite(table.values), np.inf, table.values)
    table, steps = table._replace(values=values), table.steps
    if not values.size:
        return table
    away = _distance_from_usual(values)
    score = away.max(axis=0) + 1e-9 * np.count_nonzero(~np.isnan(values), axis=0)
    few = len(steps) <= columns
    buckets = steps if few else (steps - steps[0]) // ((steps[-1] - steps[0] + 1) / (0.8 * columns))
    order = np.lexsort((-score, buckets))
    chosen = order[np.flatnonzero(np.diff(buckets[order], prepend=-math.inf))]
    peaks = np.union1d(away.argmax(axis=1), np.flatnonzero(score > math.log(10)))
    peaks = peaks[~np.isin(steps[peaks], steps[chosen])]
    peaks = peaks[np.argsort(-score[peaks], kind="stable")][: max(0, columns - len(chosen))]
    rows = np.concatenate([chosen, peaks])
    return table.rows(rows[np.unique(steps[rows], return_index=True)[1]])


def _distance_from_usual(values: Floats) -> Floats:
    """In logarithms, from each layer's median. A layer's zeros count as a hundredth of its mean size."""
    with np.errstate(all="ignore"):
        finite = np.where(np.isfinite(values), np.abs(values), np.nan)
        counts = np.count_nonzero(~np.isnan(finite), axis=1, keepdims=True)
        sizes = np.log(np.where(finite == 0, np.nansum(finite, axis=1, keepdims=True) / counts / 100, finite))
        usual = np.take_along_axis(np.sort(sizes, axis=1), counts // 2, axis=1)  # NaN sorts last
        away = np.nan_to_num(np.abs(sizes - usual), posinf=0)
    return np.where(np.isinf(values), 1e9, away)


def _figures(table: StepTable, drawn: tuple[str, ...]) -> dict[str, Floats]:
    figures = {name: table.column(name) for name in drawn if name in table.columns}
    unit = next((name for name in _UNITS if name in table.columns), "steps")
    seconds = table.column("step_seconds")
    amounts = np.ones(len(seconds)) if unit == "steps" else table.column(unit)
    with np.errstate(all="ignore"):
        rate = amounts / seconds
    return figures | {f"{unit}_per_second": np.where(np.isfinite(rate), rate, ABSENT)}
