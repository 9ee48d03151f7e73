"""loss_divergence: the loss went up and stayed there."""

import math
from dataclasses import dataclass

from gradlens_otel.detectors.baselines.accumulation import piling_up
from gradlens_otel.detectors.baselines.excursion import GROSS, Excursion
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.series import LAG, RECENT, WINDOW
from gradlens_otel.detectors.finding import Detector, Finding, Limits
from gradlens_otel.detectors.reasons import blow_up
from gradlens_otel.records import Sample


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
    patience: int = 5
    recovery: int = 30

    def __post_init__(self) -> None:
        self.high = Excursion()
        self._version = 0
        self._limit = math.inf
        self._first: float | None = None
        self._best_step = 0

    def observe(self, sample: Sample, past: Baselines) -> Finding | None:
        loss, high, losses = past.loss, self.high, past.losses
        if loss is None:
            return high.finding
        if high.finding is not None:
            return high.follow(loss, sample.step, self.recovery)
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
            self._limit = max(self.start_factor * loss, loss + 1) if loss > 0.01 else math.inf

        if loss <= self._limit or (past.since_restart < WINDOW and loss < losses.start):
            high.length = 0
            return None
        high.extend(loss, sample.step, gross=loss - losses.level > GROSS * (self._limit - losses.level))
        if high.length < self._patience(past):
            return None
        if not losses.version and past.negative:
            return None
        usual = losses.level if losses.version else self._first
        message = (
            f"The loss rose from {usual:.4g} at step {high.onset:,}, "
            f"reached {high.peak:.4g} by step {sample.step:,} and stayed high"
        )
        return high.open(message, self._limit, piling=piling_up(past, high.onset))

    def limits(self, past: Baselines) -> Limits:
        stale = past.losses.version != self._version and not self.high.length
        return Limits() if self.high.finding else Limits(self._jump_limit(past) if stale else self._limit)

    def _patience(self, past: Baselines) -> int:
        losses = past.losses
        if not losses.version:
            return max(self.patience, LAG)
        # Five values above the highest of twelve come by chance once in 6,000 tries.
        near = self.high.lowest < losses.level + 3 * (losses.top - losses.level)
        return 2 * self.patience if near and losses.count < WINDOW // 2 else self.patience

    def _jump_limit(self, past: Baselines) -> float:
        losses = past.losses
        size = past.loss_size if past.negative else losses.level
        return max(
            losses.top,
            losses.floor + self.deviations * losses.floor_deviation,
            losses.level + max(self.rise * size, self.progress_lost * past.progress),
        )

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
        if losses.recent_low <= limit:
            return None
        high.onset, high.peak, high.peak_step = self._best_step, max(losses.values[-RECENT:]), step
        return high.open(
            f"The loss crept from {best:.4g} to {losses.recent_median:.4g} "
            f"between steps {high.onset:,} and {step:,}",
            limit,
        )

    reasons = staticmethod(blow_up)
