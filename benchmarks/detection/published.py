"""Published alarm rules, re-implemented from their descriptions, with windows counted in rows.

Each takes a run's losses and gradient norms, NaN where there is none, and says in which rows it fires.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gradlens_otel.records import Floats

Alarms = NDArray[np.bool_]


def zclip(losses: Floats, norms: Floats) -> Alarms:
    """Gradient z-score over 2.5, against moving averages of the clipped norm. Made to clip, not to page."""
    alarms = np.zeros(len(norms), dtype=bool)
    rows = np.flatnonzero(np.isfinite(norms))
    if len(rows) <= 25:
        return alarms
    mean, variance = float(norms[rows[:25]].mean()), float(norms[rows[:25]].var())
    for row, norm in zip(rows[25:].tolist(), norms[rows[25:]].tolist(), strict=True):
        deviation = math.sqrt(variance)
        if (score := (norm - mean) / (deviation + 1e-6)) > 2.5:
            alarms[row], norm = True, mean + 2.5**2 * deviation / score
        mean = 0.97 * mean + 0.03 * norm
        variance = 0.97 * variance + 0.03 * (norm - mean) ** 2
    return alarms


def olmo_core(losses: Floats, norms: Floats) -> Alarms:
    """Loss or gradient over the mean plus 6 deviations of 128. Made to skip steps."""
    return (losses > _limit(losses, 128, 1, 6)) | (norms > _limit(norms, 128, 1, 6))


def lightning(losses: Floats, norms: Floats) -> Alarms:
    """Loss 3x the mean of 10."""
    return losses > _limit(losses, 10, 3, 0)


def llm_foundry(losses: Floats, norms: Floats) -> Alarms:
    """Loss 2x the mean of 100, five times in a row."""
    return _lowest_of_five(losses - _limit(losses, 100, 2, 0)) > 0


def marin(losses: Floats, norms: Floats) -> Alarms:
    """The lowest of 5 losses over the mean plus 6 deviations (at least 0.05) of the 55 before."""
    limit = np.maximum(_limit(losses, 55, 1, 6), _limit(losses, 55, 1, 0) + 0.05)
    return _lowest_of_five(losses) > np.concatenate([np.full(4, np.nan), limit[:-4]])


RULES: dict[str, Callable[[Floats, Floats], Alarms]] = {
    "ZClip": zclip,
    "OLMo-core": olmo_core,
    "Lightning": lightning,
    "llm-foundry": llm_foundry,
    "after Marin": marin,
}


def _limit(values: Floats, window: int, means: float, deviations: float) -> Floats:
    """For each row, a sum of the mean and the standard deviation of the finite values before it."""
    limit = np.full(len(values), np.nan)
    rows = np.flatnonzero(np.isfinite(values))
    if len(rows) > window:
        past = sliding_window_view(values[rows[:-1]], window)
        limit[rows[window:]] = means * past.mean(axis=1) + (deviations and deviations * past.std(axis=1))
    return limit


def _lowest_of_five(values: Floats) -> Floats:
    return sliding_window_view(np.concatenate([np.full(4, np.nan), values]), 5).min(axis=1)
