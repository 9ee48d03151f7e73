"""exploding_gradients: the whole gradient, or one layer's, became far larger and stayed so."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from gradlens_otel.detectors.baselines.accumulation import Accumulation, piling_up
from gradlens_otel.detectors.baselines.culprit import Culprit, WeightJumps, culprit
from gradlens_otel.detectors.baselines.excursion import GROSS, Excursion
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.runaway import runaway_limit
from gradlens_otel.detectors.baselines.series import RECENT, WINDOW
from gradlens_otel.detectors.finding import Detector, Finding, times
from gradlens_otel.detectors.reasons import blow_up
from gradlens_otel.records import Floats, Layers, Sample

_ABRUPT = 4.0  # over the step before. Healthy gradients that grow take many steps to do it
_ERUPTION = 50.0
_MOST_SURPRISE = 30.0
_BOTTOMLESS = 100.0  # times the starting loss
# Of the whole norm. While the loss falls fast, attention's gradients may leap from near 0 to this.
_WAKING = 0.02
_BOUNCE, _SINKING = 3, 3  # times the usual loss, and the recent one
_GAIN = 0.25  # share of the loss


@dataclass
class Exploding(Detector):
    """Compares gradient norms with their medians, and with the sizes that the run has trained at before."""

    factor: float = 10.0  # healthy runs drift by 2-4x
    layer_factor: float = 30.0  # one layer is noisier than the whole
    creep_factor: float = 20.0  # over the lowest level held, or the starting one if that is higher
    layer_share: float = 1e-3  # of the usual whole norm; a smaller gradient is left alone
    leap_factor: float = 30.0  # over the highest usual norm, where the loss is not what is minimised
    growth_factor: float = 1e4  # over the starting norm: there, and while the loss gains by it
    patience: int = 5
    recovery: int = 30

    def __post_init__(self) -> None:
        self.high: Excursion = Excursion()
        self._accumulation = Accumulation()
        self._weights = WeightJumps()
        self._version = self._layers_version = 0
        self._limit = math.inf
        self._layer_limits: Floats = np.empty(0)
        self._streaks: Floats | None = None
        self._column: int | None = None  # of the layer that is followed, when the whole norm hides it
        self._samples: deque[Sample] = deque(maxlen=self.patience + 1)
        self._calm_step = 0
        self._sinking = range(0)  # the last steps in a row whose loss ran away below zero
        self._loss_then = math.inf  # when the gradient was last near its lowest

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if (weights := sample.layers.get("weight_norm")) is not None:
            self._weights.observe(weights, sample.step)
        norm, high = past.gradient, self.high
        if norm is None:
            return high.finding
        self._samples.append(sample)
        if high.finding is not None:
            if self._column is not None:
                norm = math.nan if past.row is None else past.row.item(self._column)
            return high.finding if math.isnan(norm) else high.follow(norm, sample.step, self.recovery)
        self._column = None
        if not past.task.minimises:
            return self._ran_away(norm, sample, past)

        if past.gradients.version != self._version:
            self._version = past.gradients.version
            self._limit = self._whole_limit(past)
            if crept := self._crept(sample, past):
                return crept
        if (past.loss or 0) < -_BOTTOMLESS and (sunk := self._sank(norm, sample.step, past)):
            return sunk
        if sample.gradient_cosine is not None and self._accumulation.observe(sample, past):
            return self._piled_up(sample, norm)
        if norm > self._limit and not self._follows_loss(past):
            high.extend(norm, sample.step, gross=norm > GROSS * self._limit)
            if high.length >= self.patience and (jumped := self._jumped(past)):
                return jumped
        else:
            high.length = 0
        return None if past.row is None else self._one_layer(past.row, past)

    def _ran_away(self, norm: float, sample: Sample, past: Baselines) -> Finding | None:
        norms, high = past.gradients, self.high
        if not high.length:
            self._limit = runaway_limit(norms, self.leap_factor, self.growth_factor)
        # A reward that is new raises a squared error, and the gradient as its root. An explosion does more.
        surprise = math.sqrt(abs(past.loss or 0) / max(1.0, past.sizes.highest_high))
        if norm <= self._limit * min(max(1.0, surprise), _MOST_SURPRISE):
            high.length = 0
            return None
        high.extend(norm, sample.step, gross=norm > GROSS * self._limit)
        if high.length < (2 if high.lowest > GROSS * GROSS * self._limit else self.patience):
            return None
        if high.lowest < self.leap_factor * norms.highest_high:
            grown = f"Gradients ran away from {norms.start:.3g} at the start to {high.peak:.3g}"
            return high.open(f"{grown} by step {sample.step:,}", self._limit)
        found = self._weights.culprit if self._weights.step >= high.onset else Culprit()
        first = self._samples[-min(high.length, len(self._samples))].gradients
        if found.layer is None and first is not None:
            found = culprit(first, past.layers.of(first.names))
        size = times(high.peak, norms.median or norms.highest_high)
        return self._exploded("Gradients", size, self._limit, found)

    def _whole_limit(self, past: Baselines) -> float:
        norms, highest = past.gradients, past.gradient_highest
        if norms.median <= 0:
            return self.factor * max(highest, norms.top) or math.inf
        # Bursts that keep coming are part of the run, but an earlier eruption must not hide the next.
        limit = max(self.factor * norms.median, min(norms.top, _ERUPTION * norms.high))
        faded = past.fitted or not past.learning or highest > _ERUPTION * self.factor * norms.median
        if faded or past.since_restart < WINDOW:
            # Such a gradient may come back to the size at which the run trained before.
            return max(limit, min(max(_ERUPTION * norms.median, highest / 2), highest * 2))
        return limit

    def _follows_loss(self, past: Baselines) -> bool:
        """A small loss bounced, and its gradient with it. Whether that matters is judged on the loss."""
        if past.loss is None or past.gradient is None or past.negative:
            return False
        bounced = _BOUNCE * past.losses.median < past.loss < past.losses.start
        return bounced and past.gradient < self.factor * past.gradient_highest

    def _jumped(self, past: Baselines) -> Finding | None:
        high, before = self.high, self._samples[0].gradient_norm or 0.0
        if len(self._samples) > self.patience and high.lowest < _ABRUPT * before and past.falling:
            return None
        size = times(high.peak, past.gradients.median or past.gradient_highest)
        if high.lowest < _ABRUPT * before and piling_up(past, high.onset):
            high.onset = past.aligned_since
            message = f"Gradients grew to {size} their usual size since step {high.onset:,}"
            return high.open(message, self._limit, piling=True)
        first = self._samples[-min(high.length, len(self._samples))]
        found = Culprit()
        if self._weights.culprit.layer is not None and self._weights.step >= high.onset:
            found = self._weights.culprit
        elif first.gradients is not None:
            jumped = first.loss is not None and first.loss > past.losses.top + past.loss_size
            found = culprit(first.gradients, past.layers.of(first.gradients.names), loss_jumped=jumped)
        return self._exploded("Gradients", size, self._limit, found)

    def _exploded(self, what: str, size: str, limit: float, found: Culprit) -> Finding:
        message = f"{what} exploded at step {self.high.onset:,} and reached {size} their usual size"
        return self.high.open(f"{message} by step {self._samples[-1].step:,}{found.sign}", limit, found.layer)

    def _crept(self, sample: Sample, past: Baselines) -> Finding | None:
        norms, high = past.gradients, self.high
        usual = self._creep_base(past)
        if norms.recent_median <= 2 * usual or not self._calm_step:
            self._calm_step = sample.step
        if usual <= 0 or norms.recent_low <= self.creep_factor * usual:
            return None
        layer, sign = Culprit()
        if past.row is not None:
            now = Layers(tuple(past.layers.names), np.nan_to_num(past.row))
            layer, sign = culprit(now, past.layers.lowest)
        high.onset, high.peak, high.peak_step = self._calm_step, max(norms.values[-RECENT:]), sample.step
        crept = f"Gradients crept to {times(norms.recent_median, usual)} their usual size"
        message = f"{crept} between steps {high.onset:,} and {sample.step:,}{sign}"
        return high.open(message, self.creep_factor * usual / 2, layer, piling_up(past, sample.step))

    def _sank(self, norm: float, step: int, past: Baselines) -> Finding | None:
        """A density's loss falls with the logarithm of its gradient. One that multiplies below zero has no floor."""
        losses, limit = past.losses, self.creep_factor * past.gradient_early
        bottom = min(-_BOTTOMLESS * abs(losses.start), _SINKING * losses.recent_median)
        if not (losses.version and (past.loss or 0) < bottom and norm > limit > 0):
            return None
        if step - 1 not in self._sinking:
            self._sinking = range(step, step)
        self._sinking = range(self._sinking.start, step + 1)
        if len(self._sinking) < self.patience:
            return None
        high = self.high
        high.onset, high.peak, high.peak_step = self._calm_step or self._sinking.start, norm, step
        grown = f"Gradients ran away to {times(norm, past.gradient_early)} their starting size"
        return high.open(f"{grown} by step {step:,}, as the loss fell to {past.loss:.4g}", limit)

    def _creep_base(self, past: Baselines) -> float:
        """Gradients may grow back to their starting size and far beyond, as long as the loss gains by it."""
        lowest, losses = past.gradients.lowest_high, past.losses
        if past.gradients.recent_median <= 2 * lowest:
            self._loss_then = losses.median
        gained = losses.recent_median < self._loss_then - _GAIN * past.loss_size
        if gained and (past.negative or past.task.annealed or losses.recent_median <= losses.lowest_high):
            # A density sharpens.
            return max(lowest, past.gradient_early) * self.growth_factor / self.creep_factor
        excused = gained or past.fitted or past.falling or not past.learning
        return max(lowest, past.gradient_early / (1 if excused else self.factor))

    def _piled_up(self, sample: Sample, norm: float) -> Finding:
        high, pile = self.high, self._accumulation
        high.onset, high.peak, high.peak_step = pile.onset, norm, sample.step
        message = f"Gradients grew to {times(norm, pile.before)} their size since step {pile.onset:,}"
        finding = high.open(message, 2 * pile.before, piling=True)
        self._accumulation = Accumulation()
        return finding

    def _by_layer(self, past: Baselines) -> Floats:
        layers = past.layers
        if len(layers.names) != len(self._layer_limits):
            self._streaks, self._layers_version = None, -1
        if layers.version != self._layers_version:
            self._layers_version = layers.version
            limits = np.maximum(self.layer_factor * layers.median, _ABRUPT * layers.top)
            limits = np.maximum(limits, layers.highest)
            limits = np.maximum(limits, self.layer_share * past.gradients.median)
            self._layer_limits = np.where(layers.median > 0, limits, np.inf)
        return self._layer_limits

    def _one_layer(self, row: Floats, past: Baselines) -> Finding | None:
        hot = row > self._by_layer(past)
        if not np.count_nonzero(hot) or self._follows_loss(past):
            self._streaks = None
            return None
        self._streaks = np.where(hot, 1.0 if self._streaks is None else self._streaks + 1.0, 0.0)
        lasting = np.flatnonzero(self._streaks == self.patience)
        return self._layer_jumped(lasting.tolist(), past) if len(lasting) else None

    def _layer_jumped(self, columns: list[int], past: Baselines) -> Finding | None:
        layers, high = past.layers, self.high
        steps = [(one.step, one.gradients.as_dict()) for one in self._samples if one.gradients is not None]
        if len(steps) <= self.patience:
            return None
        # A gradual rise is how a layer that starts near zero wakes up, and how a faded gradient returns.
        gradual = layers.count > WINDOW and not past.falling
        for column in reversed(columns):  # backward infects the earlier layers
            name = layers.names[column]
            before, *after = (norms.get(name, 0.0) for _, norms in steps)
            large = min(after) > max(past.gradient_highest, self.layer_factor * layers.highest[column])
            waking = past.falling and min(after) < _WAKING * past.gradients.median
            if name not in past.idle and not waking and (after[0] > _ABRUPT * before or (gradual and large)):
                high.length = 0
                for (step, _), norm in zip(steps[1:], after, strict=True):
                    high.extend(norm, step)
                self._column, self._streaks = column, None
                now = Layers(tuple(steps[1][1]), np.array(list(steps[1][1].values())))
                size, limit = times(high.peak, layers.median[column]), self._layer_limits.item(column) / 2
                return self._exploded("Some gradients", size, limit, culprit(now, layers.of(now.names)))
        return None

    reasons = staticmethod(blow_up)
