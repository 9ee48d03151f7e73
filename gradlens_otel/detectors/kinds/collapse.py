"""loss_collapse: a steady loss suddenly became too good, as when data repeats or labels leak."""

import math
from dataclasses import dataclass
from typing import ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.series import RECENT, WINDOW
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Detector, Finding, Reasons
from gradlens_otel.records import Sample

_ARMED_AFTER = 3  # times `RECENT` losses
_PLATEAU = 0.2  # share of the starting loss


@dataclass
class Collapse(Detector):
    """A loss that is still falling fast has a wide window, and so a limit that it never reaches."""

    fall: float = 0.4  # share of the usual loss
    deviations: float = 6.0
    patience: int = 5
    recovery: int = 30
    settle: int = 500  # steps after which the lower loss is the usual one

    def __post_init__(self) -> None:
        self._version = self._length = self._onset = self._calm = 0
        self._epoch = self._epoch_began = 0
        self._limit = -math.inf

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        loss, losses, finding = past.loss, past.losses, self._finding
        epoch = sample.custom.get("epoch") if sample.custom else None
        if epoch is not None and math.isfinite(epoch) and math.ceil(epoch) != self._epoch:
            self._epoch, self._epoch_began = math.ceil(epoch), losses.count
        if loss is None:
            return finding
        if finding is not None:
            self._length += 1
            self._calm = self._calm + 1 if loss >= self._limit else 0
            if finding.peak is None or loss < finding.peak:
                finding.peak, finding.peak_step = loss, sample.step
            if self._calm >= self.recovery or (self._length >= self.settle and loss != 0):
                self._finding, self._length, self._limit = None, 0, -math.inf
            return self._finding
        if losses.version != self._version and not self._length:
            self._version, self._limit = losses.version, -math.inf
            if losses.count >= _ARMED_AFTER * RECENT and not past.fitted and not past.task.annealed:
                drop = max(self.fall * past.loss_size, self.deviations * losses.deviation)
                self._limit = min(losses.median - drop, losses.low - self.fall * past.loss_size / 2)
                if losses.low > 0 and not past.negative:  # however noisy such a loss is, it is never 0
                    self._limit = max(self._limit, math.ulp(0))
        # A lower learning rate brings the loss down at once, and so do layers that are unfrozen.
        crosses = loss < 0 < losses.start and not past.negative  # so a share of it has meant nothing
        changed = past.since_rate_drop < WINDOW or past.layers.count - past.layers.joined < WINDOW
        if loss >= self._limit or crosses or changed:
            self._length = 0
            return None
        if not self._length:
            self._onset = sample.step
            if self._epoch > 1 and losses.count - self._epoch_began <= 2 * self.patience and loss:
                self._length = self.patience  # data that is seen again is easier, so this stair is not told
        self._length += 1
        # Leaving the initial plateau is the run's first success, unless it happens from one step to the next.
        on_plateau = losses.median > losses.start - _PLATEAU * abs(losses.start)
        told = self._length == self.patience
        if told and (
            not on_plateau or losses.values[-min(self.patience + 1, len(losses.values))] >= losses.low
        ):
            hint = "that batches still hold labels" if loss == 0 else "for repeated data or leaked labels"
            fell = f"The loss fell from a steady {losses.median:.4g} to {loss:.4g}"
            message = f"{fell} at step {self._onset:,}; check {hint}."
            self._finding, self._calm = Finding("warning", self._onset, message, None, loss, sample.step), 0
        return self._finding

    causes: ClassVar = {
        "repeated_data": Cause(
            "The task became easier at once: data repeats, or the labels leak into the input.",
            "Check the loader's position and shuffling, and the attention mask; compare with held-out data.",
        )
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        if evidence.incident.peak != 0:  # an easier task gives a lower loss, and not none at all
            yield "repeated_data", ""
