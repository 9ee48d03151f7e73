"""loss_divergence: the loss went up and stayed there."""

import math
from dataclasses import dataclass

from gradlens_otel.detectors.baselines.accumulation import piling_up
from gradlens_otel.detectors.baselines.excursion import GROSS, Excursion
from gradlens_otel.detectors.baselines.parts import LossParts
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.runaway import runaway_limit
from gradlens_otel.detectors.baselines.series import LAG, RECENT, WINDOW
from gradlens_otel.detectors.finding import Detector, Finding
from gradlens_otel.detectors.reasons import blow_up
from gradlens_otel.records import Sample

_CLEAR = 0.1  # a first loss below this may be near zero by construction
_LEAST_SIZE = 10.0  # so that the square of a first reward of 100 is no leap
_WILD = 4.0  # times the first loss
_NEAR_ZERO = 0.01  # a first loss that gives no limit at all
_NEAR_HIGHEST, _CLIMB = 0.9, 1.5  # times the highest loss, and the one a few steps ago
_BURSTS_AFTER, _STEPS_PER_BURST, _NO_BETTER = 100, 4, 0.8  # the last is a share of the first loss
_NEAR_TOP = 3  # times the bursts' height


@dataclass
class Divergence(Detector):
    """A rise counts when it is beyond the noise, a good share of the loss, and undoes some of the training.

    The noise test is by rank, so it holds for any shape of noise: two humps, heavy tails.
    """

    rise: float = 0.3  # share of the usual loss
    creep: float = 0.5  # the same, above the best level that the run ever held
    progress_lost: float = 0.05  # a loss of 1e-5 that becomes 1e-3 has lost nothing
    deviations: float = 6.0  # for noise that comes in runs, which ranks do not cover
    start_factor: float = 10.0  # over the very first loss, for a run that never had a baseline
    leap_factor: float = 1e3  # over its highest usual size, for a loss that is not what is minimised
    growth_factor: float = 1e4  # there, over its starting size
    patience: int = 5
    recovery: int = 30

    def __post_init__(self) -> None:
        self.high: Excursion = Excursion()
        self._parts = LossParts()
        self._version = 0
        self._limit = math.inf
        self._first: float | None = None
        self._best_step = self._bursts = 0
        self._sunk = False  # the open finding is about the loss's size
        self._before = math.inf  # the last loss that was not high

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        loss, high = past.loss, self.high
        if loss is None:
            return high.finding
        if sample.custom:
            self._parts.rows.append((sample.step, loss, sample.custom))
        if high.finding is not None:
            return high.follow(abs(loss) if self._sunk else loss, sample.step, self.recovery)
        found = self._judge(loss, sample, past)
        if found and not self._sunk and self._parts.reweighted(found.step, sample.step):
            high.finding, past.outdated = None, past.outdated or not past.frozen
        return high.finding

    def _judge(self, loss: float, sample: Sample, past: Baselines) -> Finding | None:
        high, losses = self.high, past.losses
        bottom = -self.leap_factor * max(1.0, abs(self._first or loss)) if loss < 0 else -math.inf
        self._sunk = not past.task.minimises or loss < bottom
        if self._sunk:
            return self._ran_away(loss, sample.step, past)
        if losses.version != self._version:
            self._version = losses.version
            if not high.length:
                self._limit = self._jump_limit(past)
            if crept := self._crept(sample.step, past):
                return crept
        elif self._first is None and not losses.version:
            # Some losses start at zero by construction, such as a distance from the initial model,
            # and one that can be negative may start near zero by chance.
            self._first = loss
            self._limit = max(self.start_factor * loss, loss + 1) if loss > _NEAR_ZERO else math.inf

        if losses.count < WINDOW and (wild := self._never_calm(loss, sample.step, past)):
            return wild
        restarted = past.since_restart < WINDOW and loss < losses.start
        if loss <= self._limit or restarted or self._is_planned(past):
            high.length, self._before = 0, loss
            return None
        high.extend(loss, sample.step, gross=loss - losses.level > GROSS * (self._limit - losses.level))
        if high.length < self._patience(past):
            return None
        if not losses.version and past.negative:
            return None
        usual = losses.level if losses.version else self._first
        rose = f"The loss rose from {usual:.4g} at step {high.onset:,}"
        message = f"{rose}, reached {high.peak:.4g} by step {sample.step:,} and stayed high"
        return high.open(message, self._limit, piling=piling_up(past, high.onset))

    def _size_limit(self, past: Baselines) -> float:
        if past.task.minimises:
            return self.leap_factor * max(1.0, abs(self._first or 0))
        return runaway_limit(past.sizes, self.leap_factor, self.growth_factor, _LEAST_SIZE)

    def _ran_away(self, loss: float, step: int, past: Baselines) -> Finding | None:
        high, limit = self.high, self._size_limit(past)
        if abs(loss) <= limit:
            high.length = 0
            return None
        high.extend(abs(loss), step, gross=abs(loss) > GROSS * limit)
        if high.length < self.patience:
            return None
        start = past.losses.start if past.losses.version else past.losses.values[0]
        message = f"The loss ran away from {start:.4g} at the start to {loss:.4g} by step {step:,}"
        return high.open(message, limit)

    def _never_calm(self, loss: float, step: int, past: Baselines) -> Finding | None:
        """A run that is wild from its first steps has no baseline worth the name, but it has its first loss."""
        first, values, high = self._first or 0.0, past.losses.values, self.high
        if first < _CLEAR or past.negative or loss <= _WILD * first:
            return None
        self._bursts += 1
        last = [*values[-LAG + 2 :], loss]
        # A noisy loss may begin near zero by chance.
        wild = not past.losses.version and min(last) > _WILD * max(first, 1.0)
        climbs = wild and loss > max(_NEAR_HIGHEST * max(values), _CLIMB * last[0])
        often = len(values) >= _BURSTS_AFTER and self._bursts > len(values) / _STEPS_PER_BURST
        bursts = often and min(values[-RECENT:]) > _NO_BETTER * first
        if not (climbs or bursts):
            return None
        onset = high.onset if high.length else step
        high.onset, high.peak, high.peak_step = onset, max(loss, *values), step
        message = f"The loss began at {first:.4g}, and has reached {high.peak:.4g} by step {step:,} without settling"
        return high.open(message, _WILD * first)

    def _is_planned(self, past: Baselines) -> bool:
        """A weight that is raised over time lifts the loss gently, and not past that of an untrained model."""
        loss, losses = past.loss or 0.0, past.losses
        untrained = losses.start + self.rise * abs(losses.start)
        if not past.task.annealed or not losses.version or loss > untrained:
            return False
        return loss - self._before < 2 * (self._limit - losses.level)

    def _patience(self, past: Baselines) -> int:
        losses = past.losses
        if not losses.version:
            return max(self.patience, LAG)
        # Five values above the highest of twelve come by chance once in 6,000 tries.
        near = self.high.lowest < losses.level + _NEAR_TOP * (losses.top - losses.level)
        return 2 * self.patience if near and losses.count < WINDOW // 2 else self.patience

    def _jump_limit(self, past: Baselines) -> float:
        losses = past.losses
        size = past.loss_size if past.negative else losses.level
        rise = max(self.rise * size, self.progress_lost * past.progress)
        return max(losses.top, losses.floor + self.deviations * losses.floor_deviation, losses.level + rise)

    def _crept(self, step: int, past: Baselines) -> Finding | None:
        """Nine in ten of the newest losses are well above nine in ten of the best stretch."""
        losses, high = past.losses, self.high
        if past.since_restart < 2 * WINDOW and losses.recent_median < losses.start:
            losses.lowest_high = max(losses.high, losses.recent_median)  # a warm restart gives loss back
        best = losses.lowest_high
        if losses.recent_median <= best or not self._best_step:
            self._best_step = step
        if losses.count < 2 * RECENT:
            losses.lowest_high = losses.high  # too few values to call a best
            return None
        gained = max(losses.start - best, 0.0)
        size = max(gained, self.deviations * losses.deviation) if past.negative else best
        limit = best + max(self.creep * size, self.progress_lost * gained, losses.floor_deviation)
        if past.task.annealed:
            limit = max(limit, losses.start + self.rise * abs(losses.start))
        if losses.recent_low <= limit:
            return None
        high.onset, high.peak, high.peak_step = self._best_step, max(losses.values[-RECENT:]), step
        crept = f"The loss crept from {best:.4g} to {losses.recent_median:.4g}"
        return high.open(f"{crept} between steps {high.onset:,} and {step:,}", limit)

    reasons = staticmethod(blow_up)
