"""Which rows of a batch stand out, against what this process has seen in sound steps."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.collectors.origin.looks import Glimpse, Rows
from gradlens_otel.records import ODDITIES

_HUGE = 5.0  # times the largest value of any sound batch
_HUGE_ALONE = 100.0  # times the batch's median row, while few sound ones have been seen
_ENOUGH = 32  # rows
_MOST_NAMES = 256


class Odd(NamedTuple):
    gravity: int  # the place in ODDITIES, so the gravest is the least
    tensor: str
    rows: tuple[int, ...]


@dataclass
class _Usual:
    rows: int = 0
    largest: float = 0.0
    signs: set[str] = field(default_factory=set)  # that sound steps had too, as masks and padding do


class OddRows:
    def __init__(self) -> None:
        self._usual: defaultdict[str, _Usual] = defaultdict(_Usual)

    def learn(self, batch: Glimpse) -> None:
        if len(self._usual) > _MOST_NAMES:
            self._usual.clear()
        for tensor in batch.tensors:
            usual, sizes = self._usual[tensor.name], _sizes(tensor)
            usual.rows += len(sizes)
            usual.largest = sizes.max(initial=usual.largest, where=np.isfinite(sizes))
            usual.signs.update(sign for sign, _, rows in _signs(tensor) if rows.any())

    def find(self, batch: Glimpse) -> Odd | None:
        """The gravest oddity alone, with the rows that have it in any tensor."""
        found = sorted(odd for tensor in batch.tensors for odd in self._oddities(tensor) if odd.rows)
        if not found:
            return None
        rows = {row for odd in found if odd.gravity == found[0].gravity for row in odd.rows}
        return found[0]._replace(rows=tuple(sorted(rows)))

    def _oddities(self, tensor: Rows) -> Iterator[Odd]:
        def odd(how: str, rows: NDArray[np.bool_]) -> Odd:
            return Odd(ODDITIES.index(how), tensor.name, tuple(np.flatnonzero(rows).tolist()))

        usual, sizes = self._usual.get(tensor.name) or _Usual(), _sizes(tensor)
        known = usual.rows >= _ENOUGH
        for sign, how, rows in _signs(tensor):
            if sign not in usual.signs and (known or sign in ("nan", "no label") or rows.mean() < 0.5):
                yield odd(how, rows)
        if tensor.floating and (finite := np.isfinite(sizes)).any():
            alone = max(_HUGE * usual.largest, _HUGE_ALONE * float(np.median(sizes[finite])))
            if limit := _HUGE * usual.largest if known else alone:
                yield odd("huge", finite & (sizes > limit))


def _sizes(tensor: Rows) -> NDArray[np.float64]:
    low, high, _ = tensor.values.reshape(3, -1)
    return np.maximum(-low, high)


def _signs(tensor: Rows) -> Iterator[tuple[str, str, NDArray[np.bool_]]]:
    low, high, _ = tensor.values.reshape(3, -1)
    if tensor.floating:
        yield "nan", "not finite", np.isnan(high)
        yield "infinity", "not finite", np.isinf(low) | np.isinf(high)
    else:
        ignored = (low == high) & ((high == -100) | (high == -1))
        yield "no label", "every label ignored", ignored & ignored.all()
        yield "ignored", "every label ignored", ignored
    if tensor.width > 1:
        yield "zero", "all zero", (low == 0) & (high == 0)
