"""The run's own past, which the detectors share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradlens_otel.detectors.baselines.layers import LayerSeries
from gradlens_otel.detectors.baselines.series import WINDOW, RunningLevels
from gradlens_otel.detectors.task import Task
from gradlens_otel.records import Floats, Sample

_ALIGNED = 0.85
_LEAP = 5.0  # times the highest learning rate that the run has trained at
_TRIES = 5  # steps that show what a leap has done
_UNUSUAL_LOSS = 0.3  # share by which it is above its level
_UNUSUAL_GRADIENT = 10.0  # times its median
_SCALARS = ["gradient_early", "gradient_highest", "negative", "learning"]
_SCALARS += ["peak_rate", "since_restart", "since_rate_drop"]
_LONG_AGO = 4  # windows
_CLEAR_DEVIATIONS, _NEWEST = 6, 5  # of a fall, and the losses that show one
_FITTED_BELOW, _LEARNING_FALL = 0.05, 0.1  # shares of the starting loss
_RATE_DROP, _NEW_PEAK, _RESTART = 0.7, 1.1, 1.5  # times the last rate, the highest, and the cycle's lowest


class Baselines:
    """What is usual for the loss and the gradients, and this step's finite figures to hold against it."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.losses = RunningLevels()
        self.sizes = RunningLevels()  # of the loss, whatever its sign, where it is not what is minimised
        self.gradients = RunningLevels()
        self.layers = LayerSeries()
        self.loss: float | None = None
        self.gradient: float | None = None
        self.row: Floats | None = None  # the layers' gradient norms, by column of `layers`
        self.span = (
            1  # the steps that this gradient stands for: its own, and those before it that were not read
        )
        self._unread = 0

        self.aligned = 0  # gradients in a row that were added to the one before, and point the same way
        self.aligned_since = 0
        self.gradient_early = 0.0  # the usual norm at the start, or while the loss first fell
        self.gradient_highest = 0.0  # the highest norm that was ever usual
        self.negative = False  # the loss has been below zero, so ratios of it mean nothing
        self.learning = False  # the loss has clearly left its starting value
        self.peak_rate = 0.0
        self.since_restart = WINDOW * _LONG_AGO  # steps since the rate went back up to an earlier value
        self.since_rate_drop = WINDOW * _LONG_AGO
        self.leap: tuple[int, float, float] | None = None  # of the rate, while untried: step, from, to
        self.outdated = False  # a detector has found that this past no longer says what is usual
        self.frozen = False  # a rise is open, so it learns nothing
        self.idle: frozenset[str] = frozenset()  # layers that the optimizer leaves alone
        self._idle_mask = np.empty(0, dtype=bool)
        self._rate = 0.0
        self._group_peaks: Sequence[float] = ()
        self._cycle_low = math.inf
        self._versions = (0, 0)

    @property
    def progress(self) -> float:
        """How far the loss has fallen."""
        return max(self.losses.start - self.losses.median, 0.0)

    @property
    def loss_size(self) -> float:
        """What a change of the loss is a share of."""
        if self.negative and self.progress > _CLEAR_DEVIATIONS * self.losses.deviation:
            return self.progress
        return abs(self.losses.median)

    @property
    def fitted(self) -> bool:
        """The loss is nearly zero, where gradients and updates rightly fade away."""
        losses = self.losses
        low = not self.negative and losses.recent_median < _FITTED_BELOW * losses.start
        return bool(losses.version) and low and self.task.minimises

    @property
    def falling(self) -> bool:
        """The newest losses are below nearly all of the older ones."""
        losses = self.losses
        return bool(losses.version) and sorted(losses.values[-_NEWEST:])[_NEWEST // 2] < losses.low

    def suspect_since(self, step: int) -> int | None:
        """If this step is unusual, the first whose weights may be harmed. A loss measures those of the step before."""
        losses, loss = self.losses, self.loss
        high = loss is not None and losses.version and loss > losses.top and self.task.minimises
        if high and (loss or 0) > losses.level + _UNUSUAL_LOSS * self.loss_size:
            return step - 1
        return step if (self.gradient or 0) > _UNUSUAL_GRADIENT * self.gradients.median > 0 else None

    def read(self, sample: Sample) -> None:
        """Take this step's figures, without yet counting them as usual."""
        loss, gradient = sample.loss, sample.gradient_norm
        self.loss = loss if loss is not None and math.isfinite(loss) else None
        self.gradient = gradient if gradient is not None and 0 <= gradient < math.inf else None
        self.row = None
        self.span, self._unread = self._unread + 1, self._unread + 1 if sample.unread else 0
        if sample.gradients is not None and self.gradient is not None:
            self.row = self.layers.row(sample.gradients)
        if (updates := sample.layers.get("update_ratio")) is not None and updates.values.any():
            names, ratios = updates
            self.idle = frozenset(names[index] for index in np.flatnonzero(ratios == 0))
            self._idle_mask = np.empty(0, dtype=bool)
        if self.idle and self.row is not None:
            self._leave_out_idle(self.row)
        if sample.gradient_cosine is not None:
            piles = sample.gradients_kept and sample.gradient_cosine > _ALIGNED and not self.idle
            self.aligned = self.aligned + 1 if piles else 0
            if self.aligned == 1:
                self.aligned_since = sample.step
        if sample.learning_rate is not None:
            self._follow_rate(sample.learning_rate, sample.step)
        if len(sample.learning_rates) > 1 and sample.learning_rates != self._group_peaks:
            self._follow_groups(sample.learning_rates, sample.step)

    def learn(self) -> None:
        """Count this step's figures as usual."""
        if self.loss is not None:
            self.losses.add(self.loss)
            if self.loss < 0:
                self.negative = True
            if not self.task.minimises:
                self.sizes.add(abs(self.loss))
        if self.gradient is not None:
            self.gradients.add(self.gradient)
        if self.row is not None:
            self.layers.add(self.row)
        if self.gradients.version != self._versions[1] or self.losses.version != self._versions[0]:
            self._versions = (self.losses.version, self.gradients.version)
            self._follow_levels()

    def forget(self, newest: int) -> None:
        for series in (self.losses, self.sizes, self.gradients, self.layers):
            series.forget(newest)

    def state(self) -> dict[str, Any]:
        series = {name: getattr(self, name).state() for name in ("losses", "sizes", "gradients", "layers")}
        return series | {name: getattr(self, name) for name in _SCALARS}

    def restore(self, state: dict[str, Any]) -> None:
        for name in ("losses", "gradients", "layers"):
            getattr(self, name).restore(state[name])
        if "sizes" in state:  # older stores have none
            self.sizes.restore(state["sizes"])
        for name in _SCALARS:
            setattr(self, name, type(getattr(self, name))(state[name]))

    def _leave_out_idle(self, row: Floats) -> None:
        # `optimizer.zero_grad()` never clears a layer that it does not hold, so that gradient piles up.
        if len(self._idle_mask) != len(row):
            self._idle_mask = np.array([name in self.idle for name in self.layers.names])
        self.gradient = math.sqrt(np.nansum(np.square(row[~self._idle_mask])))

    def _follow_rate(self, rate: float, step: int) -> None:
        self.since_restart += 1
        self.since_rate_drop += 1
        if self.leap is not None and not 0 <= step - self.leap[0] < _TRIES:
            self.leap = None
        if rate == self._rate or not math.isfinite(rate):
            return
        if rate > self.peak_rate:
            self._note_leap(self.peak_rate, rate, step)
        if rate < _RATE_DROP * self._rate:
            self.since_rate_drop = 0
        if rate < self._rate:
            self._cycle_low = rate
        elif rate > _NEW_PEAK * self.peak_rate:
            self.since_restart, self._cycle_low = WINDOW * _LONG_AGO, math.inf
        elif rate > _RESTART * self._cycle_low:
            self.since_restart = 0
        self._rate, self.peak_rate = rate, max(self.peak_rate, rate)

    def _follow_groups(self, rates: Sequence[float], step: int) -> None:
        peaks = self._group_peaks if len(rates) == len(self._group_peaks) else rates
        for peak, rate in zip(peaks, rates, strict=True):
            if rate > peak:
                self._note_leap(peak, rate, step)
        self._group_peaks = list(map(max, peaks, rates))

    def _note_leap(self, peak: float, rate: float, step: int) -> None:
        begun = max(self.losses.count, self.gradients.count) > 2  # a warm-up may begin with a leap
        if rate >= _LEAP * peak > 0 and begun:
            self.leap = (step, peak, rate)

    def _follow_levels(self) -> None:
        gradients, losses = self.gradients, self.losses
        if not gradients.version:
            return
        self.gradient_highest = max(self.gradient_highest, gradients.start, gradients.median)
        self.gradient_early = max(self.gradient_early, gradients.start)
        if losses.version and not self.learning:
            # A network that leaves its initial plateau has gradients many times those that it had on it.
            fall = max(_LEARNING_FALL * abs(losses.start), 2 * losses.floor_deviation)
            self.learning = losses.recent_median < losses.start - fall
            if self.learning or self.falling:
                self.gradient_early = max(self.gradient_early, gradients.recent_median)
