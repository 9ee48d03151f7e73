"""Each layer's usual gradient norm. One array operation a step, whatever the number of layers."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.detectors.baselines.series import ARMED_AFTER, LAG
from gradlens_otel.records import Floats, Layers

_WINDOW = 64
_ROWS = _WINDOW + LAG
_FIGURES = ("median", "top", "lowest", "highest")
_REFRESH_PART = 5  # the run grows by one such part between two refreshes


class LayerSeries:
    """A column for every layer ever seen. NaN stands for "had no gradient", and compares false."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.count = 0
        self.version = 0
        self.joined = -math.inf  # the count at which a layer that used to have no gradient last got one
        self.median: Floats = np.empty(0)
        self.top: Floats = np.empty(0)  # the window's second-highest value
        self.lowest: Floats = np.empty(0)  # lowest and highest median so far
        self.highest: Floats = np.empty(0)
        self._ring: Floats = np.empty((_ROWS, 0))
        self._due = ARMED_AFTER
        self._index: dict[str, int] = {}
        self._given: tuple[str, ...] = ()
        self._columns: NDArray[np.intp] | None = None  # of `_given`; None when that is all, in order

    def row(self, layers: Layers) -> Floats:
        """The figures by column. Layers come and go from step to step in a mixture of experts."""
        if layers.names is not self._given and layers.names != self._given:
            self._place(layers.names)
        if self._columns is None:
            return layers.values
        row = np.full(len(self.names), np.nan)
        row[self._columns] = layers.values
        return row

    def of(self, names: tuple[str, ...]) -> Floats:
        """The usual norms of some layers."""
        return self.median[[self._index[name] for name in names]]

    def add(self, row: Floats) -> None:
        self._ring[self.count % _ROWS] = row
        self.count += 1
        if self.count >= self._due:
            self._refresh()

    def forget(self, newest: int) -> None:
        self._ring[np.arange(self.count - min(newest, LAG), self.count) % _ROWS] = np.nan

    def state(self) -> dict[str, Any]:
        figures = {name: [repr(value) for value in getattr(self, name).tolist()] for name in _FIGURES}
        return {"names": list(self.names), "count": self.count, "version": self.version} | figures

    def restore(self, state: dict[str, Any]) -> None:
        self._place(tuple(state["names"]))
        for name in _FIGURES:
            setattr(self, name, np.array([float(value) for value in state[name]]))
            if len(state[name]) != len(self.names):
                raise ValueError("the layers' baselines do not match their names")
        self.count, self.version = int(state["count"]), int(state["version"])
        self._due = self.count + (_ROWS if self.version else ARMED_AFTER)

    def _place(self, names: tuple[str, ...]) -> None:
        if new := [name for name in names if name not in self._index]:
            self._index |= {name: column for column, name in enumerate(new, len(self.names))}
            self.names += new
            self._ring = np.hstack([self._ring, np.full((_ROWS, len(new)), np.nan)])
            for figure in _FIGURES:
                setattr(self, figure, np.append(getattr(self, figure), np.full(len(new), np.nan)))
        self._given = names
        self._columns = None
        if list(names) != self.names:
            self._columns = np.array([self._index[name] for name in names], dtype=np.intp)
        medians = self.median if self._columns is None else self.median[self._columns]
        if self.version and np.isnan(medians).any():
            self.joined = self.count

    def _refresh(self) -> None:
        self.version += 1
        self._due = self.count + min(_WINDOW, self.count // _REFRESH_PART)
        size = min(_WINDOW, max(ARMED_AFTER - LAG, self.count // 2))
        window = self._ring[np.arange(self.count - LAG - size, self.count - LAG) % _ROWS].T.copy()
        window.sort(axis=1)  # NaN goes last
        seen = size - np.isnan(window).sum(axis=1)
        columns = np.arange(len(self.names))
        self.median = np.where(seen >= LAG, window[columns, seen // 2], np.nan)
        self.top = window[columns, np.maximum(seen - 2, 0)]
        self.lowest = np.fmin(self.lowest, self.median)
        self.highest = np.fmax(self.highest, self.median)
