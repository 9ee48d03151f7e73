"""What `get_stats()` and `get_history()` give: gradlens's keys, and a few more."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.records import Floats, Sample
from gradlens_otel.worker.consumer import Consumer

MOST_STEPS = 10_000
MOST_NUMBERS = 1_000_000  # so a model with many parameters keeps fewer steps


class _LoggedStep(NamedTuple):
    step: int | None
    loss: float | None
    norm: float | None
    names: tuple[str, ...]  # of the parameters
    present: NDArray[np.bool_] | None
    start: int  # of its squares in the ring
    nan_alert: str | None
    relu_zeros: dict[str, float]
    custom: dict[str, float] | None

    def stats(self, ring: Floats) -> dict[str, Any]:
        norms = {}
        if self.present is not None:
            squares = ring[self.start : self.start + len(self.names)]
            shown = self.present & np.isfinite(squares)
            values = zip(self.names, np.sqrt(squares).tolist(), shown, strict=True)
            norms = {name: norm for name, norm, show in values if show}
        return {
            "step": self.step,
            "loss": self.loss,
            "global_grad_norm": self.norm,
            "grad_norm": norms,
            "dead_neuron_pct": dict(self.relu_zeros),
            "nan_alert": self.nan_alert,
            "custom_metrics": dict(self.custom or {}),
        }


_NOTHING = _LoggedStep(None, None, None, (), None, 0, None, {}, None)


class History(Consumer):
    """The latest steps, one entry for each `log()`. Dicts are built only when asked for.

    The numbers share one array. Thousands of small ones would lie between the trainer's tensors on the heap,
    and keep hundreds of megabytes from being used again.
    """

    def __init__(self) -> None:
        self._entries: deque[_LoggedStep] = deque()
        self._ring: Floats = np.empty(0)
        self._width = self._end = 0
        self._relu_zeros: dict[str, float] = {}

    def copy(self) -> "History":
        other = History()
        other._entries, other._ring = self._entries.copy(), self._ring.copy()
        return other

    def add(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if sample.new_round:
                self._relu_zeros = sample.relu_zeros or {}
            if not sample.is_logged:
                continue
            alert, norm, start = "Loss" if "loss" in sample.nonfinite else None, None, 0
            names, present, squares, first_bad = sample.parameters or ((), None, None, None)
            if squares is not None:
                norm, start = sample.gradient_norm, self._keep(squares)
                alert = f"Gradient@{first_bad}" if first_bad else alert
            gradient = (norm, names, present, start)
            entry = _LoggedStep(sample.step, sample.loss, *gradient, alert, self._relu_zeros, sample.custom)
            self._entries.append(entry)
        size = self._width + len(samples[-1].custom or ()) + len(self._relu_zeros) + 1
        for _ in range(len(self._entries) - min(MOST_STEPS, max(1, MOST_NUMBERS // size))):
            self._entries.popleft()

    def forget(self) -> None:
        self._relu_zeros = {}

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
            entry._replace(start=self._keep(old[entry.start : entry.start + len(entry.names)]))
            if entry.present is not None
            else entry
            for entry in entries
        )
