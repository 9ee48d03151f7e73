"""Cuts a run of any length down to what a screen can show, without losing a spike."""

import math
from typing import NamedTuple

import numpy as np

from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import METRIC, STEPS
from gradlens_otel.history.store.tables import ABSENT, Table, extreme_rows, measured, nonfinite
from gradlens_otel.records import Floats

Span = tuple[float, float]
EVERYTHING: Span = (-math.inf, math.inf)

MOST_ROWS = 100_000  # of whole-model figures; beyond that, the stored outlines are read
MOST_SAMPLES = 2000  # the same for a figure of the layers
_CURVES = ("loss", "grad_norm", "learning_rate", "step_seconds", "loss_scale", "host_memory_bytes")
_MOST_METRICS = 24


class Curve(NamedTuple):
    steps: Floats
    values: Floats
    redone: bool = False  # a later attempt did these steps again


def cut_down(steps: Floats, values: Floats, points: int) -> tuple[Floats, Floats]:
    known = measured(values)
    steps, values = steps[known], values[known]
    if len(steps) <= points:
        return steps, values
    rows = extreme_rows(values[None], math.ceil(2 * len(steps) / points))
    return steps[rows], values[rows]


def curves(
    reader: Reader, span: Span = EVERYTHING, points: int = 2000, mark: str | None = None
) -> dict[str, list[Curve]]:
    """The whole-model figures, each in a piece for every attempt. `mark` is like `epoch=3`."""
    parts = reader.parts(STEPS, span=span, most_rows=MOST_ROWS * (10 if mark else 1))
    marks = [one for one in reader.marks() if mark in labels(one.tags)] if mark else []
    total = sum(len(table.steps) for _, table in parts)
    found: dict[str, list[Curve]] = {}
    for attempt, table in parts:
        if mark:
            numbers = [one.number for one in marks if one.attempt == attempt.number]
            table = table.rows(np.isin(table.column("mark"), numbers))
        lost = table.steps >= reader.standing_until(attempt.number)
        for redone, piece in ((False, table.rows(~lost) if lost.any() else table), (True, table.rows(lost))):
            share = max(50, points * len(piece.steps) // total) if not mark else points
            for name, values in _figures(piece).items():
                if len((curve := Curve(*cut_down(piece.steps, values, share), redone)).steps):
                    found.setdefault(name, []).append(curve)
    return found


def throughput_of(found: dict[str, list[Curve]]) -> str:
    return next(
        (name for name in ("tokens_per_second", "samples_per_second") if name in found), "steps_per_second"
    )


def labels(tags: dict[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in tags.items()]


def heat(table: Table, columns: int) -> Table:
    """In step order, each cell with the value furthest from zero: infinity if one was not finite, NaN if none."""
    if not len(table.steps):
        return table
    table = table.rows(np.argsort(table.steps, kind="stable"))
    steps = table.steps
    buckets = steps if len(steps) <= columns else (steps - steps[0]) // ((steps[-1] - steps[0] + 1) / columns)
    starts = np.flatnonzero(np.diff(buckets, prepend=-math.inf))
    values = np.where(nonfinite(table.values), np.inf, table.values)
    high, low = np.fmax.reduceat(values, starts, axis=1), np.fmin.reduceat(values, starts, axis=1)
    return Table(table.columns, steps[starts], np.where(-low > high, low, high))


def _figures(table: Table) -> dict[str, Floats]:
    metrics = [name for name in table.columns if name.startswith(METRIC)][:_MOST_METRICS]
    shown = table.only((*_CURVES, "device_memory_bytes", *metrics))
    figures = dict(zip(shown.columns, shown.values, strict=True))
    unit = next((name for name in ("tokens", "samples") if name in table.columns), "steps")
    seconds = table.column("step_seconds")
    amounts = np.ones(len(seconds)) if unit == "steps" else table.column(unit)
    with np.errstate(all="ignore"):
        rate = amounts / seconds
    return figures | {f"{unit}_per_second": np.where(np.isfinite(rate), rate, ABSENT)}
