"""Robust statistics of one figure's recent past."""

from typing import Any

import numpy as np

from gradlens_otel.records import Floats

WINDOW = 256
LAG = 8  # the newest values stay out, so that a fault is not its own baseline
ARMED_AFTER = 20
RECENT = 32
_FLOOR = 5
_Q90 = 1.28  # standard deviations from a normal median to its 90th percentile
_FIRST_VALUES = 9
_REFRESH_PART = 6  # the run grows by one such part between two refreshes
_VALUES_PER_BURST = 100  # that `top` leaves out


class RunningLevels:
    """Takes a value a step, and works its statistics out again now and then.

    The window is the later half of the run so far, up to `WINDOW` values: the steep start of training
    says nothing about the noise that follows it.
    """

    def __init__(self) -> None:
        self.values: list[float] = []
        self.count = 0
        self.version = 0  # counts refreshes; 0 until there is a baseline
        self.start = 0.0  # median of the first values
        self.median = 0.0
        self.high = 0.0  # 90th percentile
        self.low = 0.0  # 5th percentile of the window's older half
        # These four leave out the fall of a figure that is still coming down.
        self.level = 0.0  # median
        self.top = 0.0  # about the third-highest burst
        self.floor = 0.0  # median, and upward deviation, of the lowest of five in a row
        self.floor_deviation = 0.0
        self.recent_low = 0.0  # 10th percentile and median of the newest `RECENT` values
        self.recent_median = 0.0
        self.lowest_high = float("inf")
        self.highest_high = 0.0
        self._due = ARMED_AFTER

    @property
    def deviation(self) -> float:
        """The standard deviation that the upper half implies. Neither outliers nor a lower hump move it."""
        return (self.high - self.median) / _Q90

    def add(self, value: float) -> None:
        self.values.append(value)
        self.count += 1
        if self.count >= self._due:
            self._refresh()

    def forget(self, newest: int) -> None:
        """Take out values that turned out to belong to a fault."""
        del self.values[max(ARMED_AFTER, len(self.values) - newest) :]

    def state(self) -> dict[str, Any]:
        return vars(self) | {"values": list(self.values), "lowest_high": repr(self.lowest_high)}

    def restore(self, state: dict[str, Any]) -> None:
        state = {"highest_high": state["high"]} | state  # older stores have none
        vars(self).update({name: type(blank)(state[name]) for name, blank in vars(self).items()})
        self.values = [float(value) for value in self.values]
        if len(self.values) < min(self.count, ARMED_AFTER):
            raise ValueError("a baseline has lost its values")

    def _refresh(self) -> None:
        if not self.version:
            self.start = sorted(self.values[:_FIRST_VALUES])[_FIRST_VALUES // 2]
        self.version += 1
        self._due = self.count + min(RECENT, self.count // _REFRESH_PART)
        del self.values[: -(WINDOW + LAG)]
        kept = np.fromiter(self.values, float, len(self.values))
        size = min(WINDOW, max(ARMED_AFTER - LAG, self.count // 2), len(kept) - LAG) // 4 * 4
        window = kept[-size - LAG : -LAG]

        ordered = np.sort(window)
        self.median, self.high = ordered.item(size // 2), ordered.item(size * 9 // 10)
        self.lowest_high = min(self.lowest_high, self.high)
        self.highest_high = max(self.highest_high, self.high)
        self.low = np.sort(window[: size // 2]).item(size // 40)

        if size >= RECENT and (levelled := _levelled(window)) is not None:
            window, ordered = levelled, np.sort(levelled)
        self.level = ordered.item(size // 2)
        pairs = np.maximum(window[::2], window[1::2])
        self.top = np.sort(np.maximum(pairs[::2], pairs[1::2])).item(-1 - size // _VALUES_PER_BURST)

        pairs = np.minimum(window[1:], window[:-1])
        floors = np.sort(np.minimum(np.minimum(pairs[:-3], pairs[2:-1]), window[_FLOOR - 1 :]))
        self.floor = floors.item(len(floors) // 2)
        self.floor_deviation = (floors.item(len(floors) * 9 // 10) - self.floor) / _Q90

        recent = np.sort(kept[-RECENT:])
        self.recent_low, self.recent_median = recent.item(len(recent) // 10), recent.item(len(recent) // 2)


def _levelled(window: Floats) -> Floats | None:
    """The older quarters lowered to the newest, if both the highs and the lows fell from each to the next."""
    quarters = window.reshape(4, -1)
    size = quarters.shape[1]
    ordered = np.sort(quarters)
    lows, highs = ordered[:, size // 8].tolist(), ordered[:, -1 - size // 8].tolist()
    if not (lows[0] > lows[1] > lows[2] > lows[3] and highs[0] > highs[1] > highs[2] > highs[3]):
        return None
    falls = np.minimum(np.subtract(lows, lows[-1]), np.subtract(highs, highs[-1]))
    levelled: Floats = (quarters - falls[:, None]).ravel()
    return levelled
