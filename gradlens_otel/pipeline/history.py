"""What `get_stats()` and `get_history()` give: gradlens's keys, and a few more."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from gradlens_otel.collectors.gradients import Selection
from gradlens_otel.pipeline.figures import Figures
from gradlens_otel.records import Floats

MOST_STEPS = 10_000
MOST_NUMBERS = 1_000_000  # so a model with many parameters keeps fewer steps


class _Entry(NamedTuple):
    step: int | None
    loss: float | None
    norm: float | None
    selection: Selection | None
    squares: Floats | None
    nan_alert: str | None
    relu_zeros: dict[str, float]
    custom: dict[str, float]

    def stats(self) -> dict[str, Any]:
        norms = {}
        if self.selection is not None and self.squares is not None:
            shown = self.selection.present & np.isfinite(self.squares)
            values = zip(self.selection.names.parameters, np.sqrt(self.squares).tolist(), shown, strict=True)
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


_NOTHING = _Entry(None, None, None, None, None, None, {}, {})


class History:
    """The latest steps, one entry for each `log()`. Dicts are built only when asked for."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()

    def add(self, figures: Figures, relu_zeros: dict[str, float]) -> None:
        sample, gradient = figures.sample, figures.gradient
        alert = "Loss" if sample.loss is not None and not math.isfinite(sample.loss) else None
        entry = _Entry(sample.step, sample.loss, None, None, None, alert, relu_zeros, figures.custom)
        size = len(figures.custom) + len(relu_zeros) + 1
        if gradient is not None:
            norm, squares = sample.gradient_norm, gradient.squares
            if norm is not None and not math.isfinite(norm):
                bad = ~np.isfinite(squares)
                first = next((position for position in gradient.reading.fired if bad[position]), bad.argmax())
                alert = f"Gradient@{gradient.selection.names.parameters[first]}"
            entry = _Entry(entry.step, entry.loss, norm, gradient.selection, squares, alert, *entry[-2:])
            size += len(squares)
        self._entries.append(entry)
        while len(self._entries) > min(MOST_STEPS, max(1, MOST_NUMBERS // size)):
            self._entries.popleft()

    def stats(self, step: int) -> dict[str, Any]:
        """The figures of `step`. They are absent if it is not the last one here."""
        if self._entries and self._entries[-1].step == step:
            return self._entries[-1].stats()
        return _NOTHING._replace(step=step).stats()

    def lists(self) -> dict[str, list[Any]]:
        steps = [entry.stats() for entry in self._entries.copy()]
        lists = {key: [stats[key] for stats in steps] for key in _NOTHING.stats()}
        lists["nan_alerts"] = lists.pop("nan_alert")
        return lists
