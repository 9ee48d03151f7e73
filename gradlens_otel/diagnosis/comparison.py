"""Where two stored runs first part, and what was set differently."""

from typing import NamedTuple

import numpy as np

from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import StepTable, measured, middle
from gradlens_otel.records import Floats

_SAME = 1e-5  # as a share; another order of a sum gives less
_STRETCHES, _LEAST_STEPS = 200, 20
_DEVIATIONS, _LEAST_GAP = 6.0, 0.05


class Parting(NamedTuple):
    step: int
    figure: str
    exact: bool  # they had the same values until then; otherwise they differed only by noise


class Comparison(NamedTuple):
    shared_steps: int
    parting: Parting | None
    # The one whose gradient differs most just after: its name, the step, and the ratio.
    layer: tuple[str, int, float] | None
    settings: list[tuple[str, str | None, str | None]]


def compare(one: Reader, other: Reader) -> Comparison:
    columns = ("loss", "grad_norm", "learning_rate", "samples", "tokens")
    tables = [reader.not_redone(STEPS, columns) for reader in (one, other)]
    pairs = {figure: _paired(tables[0], tables[1], figure) for figure in ("loss", "grad_norm")}
    exact = all(len(steps) < 2 or not _differ(ours, theirs)[0] for steps, ours, theirs in pairs.values())
    partings = [
        Parting(int(step), figure, exact)
        for figure, pair in pairs.items()
        if (step := (_first_difference if exact else _beyond_noise)(*pair)) is not None
    ]
    parting = min(partings, key=lambda found: found.step, default=None)
    ours, theirs = map(_settings, (one, other), tables)
    settings = [(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
    differing = [setting for setting in settings if setting[1] != setting[2]]
    shared = max(len(steps) for steps, _, _ in pairs.values())
    return Comparison(shared, parting, parting and _layer(one, other, parting.step), differing)


def _paired(one: StepTable, other: StepTable, figure: str) -> tuple[Floats, Floats, Floats]:
    one, other = (table.rows(measured(table.column(figure))) for table in (one, other))
    steps, ours, theirs = np.intersect1d(one.steps, other.steps, return_indices=True)
    return steps, one.column(figure)[ours], other.column(figure)[theirs]


def _differ(ours: Floats, theirs: Floats) -> np.ndarray:
    return ~np.isclose(ours, theirs, rtol=_SAME, atol=0, equal_nan=True)


def _first_difference(steps: Floats, ours: Floats, theirs: Floats) -> float | None:
    return next(iter(steps[_differ(ours, theirs)]), None)


def _beyond_noise(steps: Floats, ours: Floats, theirs: Floats) -> float | None:
    """The first of three stretches in a row whose medians are well apart, or the first value that one run lacks."""
    size = max(_LEAST_STEPS, len(steps) // _STRETCHES)
    found = list(steps[np.isfinite(ours) != np.isfinite(theirs)][:1])
    if (count := len(steps) // size) >= 3:
        with np.errstate(all="ignore"):
            cut = np.stack([ours, theirs])[:, : count * size].reshape(2, count, size)
            levels, noise = np.median(cut, axis=2), np.median(np.abs(np.diff(cut)), axis=2).max(axis=0)
            least = np.maximum(_DEVIATIONS * noise / np.sqrt(size), _LEAST_GAP * np.abs(levels).max(axis=0))
            apart = np.abs(levels[0] - levels[1]) > least
        found += list(steps[size * np.flatnonzero(apart[:-2] & apart[1:-1] & apart[2:])[:1]])
    return min(found, default=None)


def _layer(one: Reader, other: Reader, step: int) -> tuple[str, int, float] | None:
    """Layers are stored for some steps only, so each run gives its first from `step` on."""
    rows = [reader.not_redone("gradient_norm", span=(step, step + 2000)) for reader in (one, other)]
    if not (shared := [name for name in rows[0].columns if name in rows[1].columns]):
        return None
    at = next(iter(np.intersect1d(rows[0].steps[:3], rows[1].steps[:3])), step)
    ours, theirs = (table.only(shared).values[:, np.argmax(table.steps >= at)] for table in rows)
    with np.errstate(all="ignore"):
        apart = np.where(measured(ours) & measured(theirs), np.abs(np.log(ours / theirs)), 0.0)
        apart = np.where(np.isnan(apart), np.where(np.isnan(ours) != np.isnan(theirs), np.inf, 0.0), apart)
        place = int(apart.argmax())
        # One that does not stand out from the others tells nothing.
        stands_out = apart[place] > max(_SAME, 2 * np.median(apart)) or len(shared) == 1
        ratio = float(ours[place] / theirs[place])
        return (shared[place], int(max(at, rows[0].steps[0])), ratio) if stands_out else None


def _settings(reader: Reader, steps: StepTable) -> dict[str, str]:
    attempt, modules = reader.stepped, reader.modules()
    found = {"ranks": str(attempt.world_size), "parameters": f"{sum(one.parameters for one in modules):,}"}
    found["trainable parameters"] = f"{sum(one.trainable for one in modules):,}"
    if len(rates := (column := steps.column("learning_rate"))[np.isfinite(column)]):
        found["highest learning rate"] = f"{rates.max():.4g}"
    sizes = {unit: middle(steps.column(unit)) for unit in ("samples", "tokens")}
    found |= {f"{unit} a step": f"{size:,.0f}" for unit, size in sizes.items() if size}
    return found | attempt.settings | {f"label {name}": value for name, value in attempt.labels.items()}
