"""What `get_stats()` and `get_history()` give: gradlens's keys, and a few more."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from gradlens_otel.collectors.gradients.reading import Selection
from gradlens_otel.records import Floats
from gradlens_otel.worker.figures import Figures

MOST_STEPS = 10_000
MOST_NUMBERS = 1_000_000  # so a model with many parameters keeps fewer steps


class _Entry(NamedTuple):
    step: int | None
    loss: float | None
    norm: float | None
    selection: Selection | None
    start: int  # of its squares in the ring
    nan_alert: str | None
    relu_zeros: dict[str, float]
    custom: dict[str, float]

    def stats(self, ring: Floats) -> dict[str, Any]:
        norms = {}
        if self.selection is not None:
            squares = ring[self.start : self.start + len(self.selection.present)]
            shown = self.selection.present & np.isfinite(squares)
            values = zip(self.selection.names.parameters, np.sqrt(squares).tolist(), shown, strict=True)
            norms = {name: norm for name, norm, show in values if show}
        return {
            "step": self.step,
            "loss": self.loss,
            "global_grad_norm": self.norm,
            "grad_norm": norms,
            "dead_neuron_pct": dict(self.relu_zeros),
            "nan_alert": self.nan_alert,
            "custom_metrics": dict(self.custom),
        }


_NOTHING = _Entry(None, None, None, None, 0, None, {}, {})


class History:
    """The latest steps, one entry for each `log()`. Dicts are built only when asked for.

    The numbers share one array. Thousands of small ones would lie between the trainer's tensors on the heap,
    and keep hundreds of megabytes from being used again.
    """

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._ring: Floats = np.empty(0)
        self._width = self._end = 0

    def copy(self) -> "History":
        other = History()
        other._entries, other._ring = self._entries.copy(), self._ring.copy()
        return other

    def add(self, figures: Figures, relu_zeros: dict[str, float]) -> None:
        sample, gradient = figures.sample, figures.gradient
        alert = "Loss" if sample.loss is not None and not math.isfinite(sample.loss) else None
        norm, selection, start = None, None, 0
        if gradient is not None:
            norm, squares = sample.gradient_norm, gradient.squares
            if norm is not None and not math.isfinite(norm):
                bad = ~np.isfinite(squares)
                first = next((position for position in gradient.reading.fired if bad[position]), bad.argmax())
                alert = f"Gradient@{gradient.selection.names.parameters[first]}"
            selection, start = gradient.selection, self._keep(squares)
        self._entries.append(
            _Entry(sample.step, sample.loss, norm, selection, start, alert, relu_zeros, figures.custom)
        )
        size = self._width + len(figures.custom) + len(relu_zeros) + 1
        while len(self._entries) > min(MOST_STEPS, max(1, MOST_NUMBERS // size)):
            self._entries.popleft()

    def stats(self, step: int) -> dict[str, Any]:
        """The figures of `step`. They are absent if it is not the last one here."""
        if self._entries and self._entries[-1].step == step:
            return self._entries[-1].stats(self._ring)
        return _NOTHING._replace(step=step).stats(self._ring)

    def lists(self) -> dict[str, list[Any]]:
        steps = [entry.stats(self._ring) for entry in self._entries]
        lists = {key: [stats[key] for stats in steps] for key in _NOTHING.stats(self._ring)}
        lists["nan_alerts"] = lists.pop("nan_alert")
        return lists

    def _keep(self, squares: Floats) -> int:
        if len(squares) > self._width:
            self._widen(len(squares))
        start = self._end % len(self._ring)
        self._ring[start : start + len(squares)] = squares
        self._end = start + self._width
        return start

    def _widen(self, width: int) -> None:
        rows = min(MOST_STEPS, max(1, MOST_NUMBERS // width))
        old, entries = self._ring, list(self._entries)[-rows:]
        self._ring, self._width, self._end = np.empty(rows * width), width, 0
        self._entries = deque(
            entry._replace(start=self._keep(old[entry.start : entry.start + len(entry.selection.present)]))
            if entry.selection is not None
            else entry
            for entry in entries
        )
