"""Figures that a framework or a tracker was given, gathered for one call of `log_metrics`."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from gradlens_otel.integrations.sums import one_value

_MOST_NAMES = 2000


class Metrics:
    """A script may log twenty scalars at each step, and the monitor's queue is for steps."""

    def __init__(self, log: Callable[[Mapping[str, Any]], None]) -> None:
        self._log = log
        self._waiting: dict[str, Any] = {}
        self._sources: dict[str, str] = {}  # of each name

    def add(self, metrics: Mapping[str, object], source: str) -> None:
        """Of several sources that log one name, the first counts. What is no number is left out."""
        for name, value in _scalars(metrics, "", 2):
            if len(self._sources) < _MOST_NAMES:
                self._sources.setdefault(name, source)
            if self._sources.get(name) == source:
                if name in self._waiting:
                    self.flush()
                self._waiting[name] = value

    def flush(self) -> None:
        if self._waiting:
            waiting, self._waiting = self._waiting, {}
            self._log(waiting)


def _scalars(metrics: Mapping[Any, object], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in metrics.items():
        name = f"{prefix}{key}"
        if isinstance(value, Real):
            yield name, float(value)
        elif isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "fiu":
            yield name, float(value.item())
        elif isinstance(value, Tensor) and value.numel() == 1:
            yield name, one_value(value)
        elif isinstance(value, Mapping) and depth:
            yield from _scalars(value, f"{name}/", depth - 1)
