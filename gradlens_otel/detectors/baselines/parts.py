"""Whether the loss rose only because a weight in it did. The metrics that are logged with it show that."""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from gradlens_otel.records import Floats

_KEPT = 512  # steps
_FITTED = 48  # the newest ones, over which a weight is taken to change evenly
_MOST_PARTS = 8
_SPARE = 3  # steps beyond the unknowns of a fit
_UNEXPLAINED = 0.1  # share of the loss's noise that a fit may leave
_RISE = 0.1  # share by which a part may be above its past, beyond its noise
_MOST_WEIGHTS, _TINY = 4, 1e-300


class LossParts:
    """The loss is made of some metrics if a weighted sum of them follows it, noise and all. Names do not count."""

    def __init__(self) -> None:
        self.rows: deque[tuple[int, float, Mapping[str, float]]] = deque(maxlen=_KEPT)  # step, loss, metrics

    def reweighted(self, onset: int, step: int) -> bool:
        """Whether the loss up to `step` is a sum of metrics that are no higher than before `onset`."""
        rows = list(self.rows)
        if len(rows) < _FITTED or rows[-1][0] != step:
            return False
        since = min(sum(row[0] >= onset for row in rows), len(rows) - _FITTED // 2)
        losses = np.array([row[1] for row in rows[-_FITTED:]])
        parts, weights = [], [np.ones(_FITTED), np.linspace(0, 1, _FITTED)]
        for name in rows[-1][2]:
            values = np.array([row[2].get(name, np.nan) for row in rows])
            new, changes = values[-_FITTED:], np.diff(values[-_FITTED:])
            if not np.isfinite(new).all() or not changes.any():
                continue
            if changes.min() >= 0:
                weights.append(new)
            elif not _has_risen(values[: len(rows) - since][-_FITTED:], new[-min(since, _FITTED) :]):
                parts.append(new)
        parts.sort(key=lambda one: -np.nan_to_num(abs(np.corrcoef(np.diff(one), np.diff(losses))[0, 1])))
        del parts[_MOST_PARTS:]
        ramped = [part * weight for part in parts for weight in weights[:_MOST_WEIGHTS]]
        # A ramp may have begun within these steps, and then only the newest follow it.
        fits = [(_FITTED, ramped), (_FITTED // 2, ramped), (_FITTED // 4, ramped), (since, parts)]
        return any(_is_sum(losses[-last:], [term[-last:] for term in terms]) for last, terms in fits)


def _has_risen(before: Floats, after: Floats) -> bool:
    if not len(before := before[np.isfinite(before)]):
        return False  # a term may be logged only once it has a weight
    usual = np.median(before)
    return bool(np.median(after) > usual + _RISE * abs(usual) + 2 * np.median(np.abs(before - usual)))


def _is_sum(losses: Floats, terms: Sequence[Floats]) -> bool:
    if not terms or (spare := len(losses) - len(terms)) < _SPARE:
        return False
    columns = np.array(terms).T
    columns = columns / np.abs(columns).max(0).clip(_TINY)
    left = losses - columns @ np.linalg.lstsq(columns, losses, rcond=None)[0]
    noise = np.median(np.abs(np.diff(losses, 2))) / 2
    return bool(np.sqrt(left @ left / spare) < _UNEXPLAINED * noise)
