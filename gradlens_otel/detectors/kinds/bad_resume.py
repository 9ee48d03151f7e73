"""bad_resume: a run says that it resumes, but its loss, its learning rate or its optimizer does not continue."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import ClassVar

from gradlens_otel.catalog import Severity
from gradlens_otel.detectors.baselines.loss_history import LossHistory
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Detector, Finding, Reasons
from gradlens_otel.records import Sample

_LOSSES = 5  # one batch may be a hard one
_PLANNED_DECAY = 10.0  # a schedule may drop by this much at the very step at which the record ends
_LOST_UNCOUNTED = 0.75  # in place of `lost_share`, when the step is not known
_NEAR_STEPS, _BACK_WITHIN = 30, 0.1  # the second is a share of the old loss
# For each symptom: what may not have been loaded, and the cause.
_SYMPTOMS = {
    "loss": ("checkpoint", "weights_not_restored"),
    "rate": ("scheduler's state", "schedule_not_restored"),
    "optimizer": ("optimizer's state", "optimizer_not_restored"),
}


@dataclass
class BadResume(Detector):
    """It judges the first steps after a resume, and no others."""

    lost_share: float = 0.25  # of the fall in the loss that the run had achieved
    rate_factor: float = 2.0
    steps: int = 200  # for which a wrong rate or optimizer keeps it open; after that, only a high loss does
    waits_for = ("time",)

    def __post_init__(self) -> None:
        self._left = 0
        self._losses: deque[float] = deque(maxlen=_LOSSES)
        self._seen = self._onset = 0
        self._was = self._limit = self._back = math.inf
        self._rates: tuple[float, float, float] | None = None  # what it was, and the least and most allowed
        self._resumed = ""
        self._by_loss = self._counts_on = self._new_optimizer = False

    def on_resume(self, history: LossHistory, step: int, known: bool, blown_up: bool) -> None:
        """The coming sample is `step`. Unless that is `known` to be the run's own count, only the loss tells."""
        if not history.buckets:
            return
        near = history.near(step) if known else history.buckets[-1:]
        sound = [one for one in history.buckets if one.last <= near[-1].last and math.isfinite(one.loss)]
        self._left, self._onset, self._counts_on = self.steps, step, known
        self._resumed = f"The run resumed at step {step:,}" if known else "The launcher restarted the run"
        if sound:
            # With no step to go by, the run may be back at any checkpoint, so most of the fall must be gone.
            then = next((one for one in sound if one.last >= step - 1), sound[-1])
            then = then if known else min(sound, key=lambda one: one.loss)
            high = max(one.loss_high for one in sound if then.first - _NEAR_STEPS <= one.last <= then.last)
            fall = max(sound[0].loss - then.loss, 0.0)
            share = self.lost_share if known else max(self.lost_share, _LOST_UNCOUNTED)
            self._was = then.loss
            self._back = max(high, then.loss + _BACK_WITHIN * abs(then.loss))
            self._limit = max(then.loss + max(share * fall, 2 * (high - then.loss)), self._back)
        low, high = min(one.lowest_rate for one in near), max(one.highest_rate for one in near)
        beyond = step - near[-1].last
        if known and math.isfinite(low + high) and high > 0:
            least, most = low / self.rate_factor, high * self.rate_factor
            if beyond == 1:
                least /= _PLANNED_DECAY
            elif beyond > 1:  # the schedule has moved on unseen, and may still have been warming up
                rising = high > low and high >= max(one.highest_rate for one in history.buckets)
                least, most = 0.0, math.inf if rising else most
            self._rates = (near[-1].highest_rate, 0.0 if blown_up else least, most)  # a lower one is the cure

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if not self._left:
            return None
        self._left -= 1
        was_open = self._finding is not None
        if self._rates is not None and (rate := sample.learning_rate) is not None:
            (was, least, most), self._rates = self._rates, None
            if not least <= rate <= most:
                self._open("rate", f"its learning rate is {rate:.3g}, where it was {was:.3g}")
        self._new_optimizer |= self._counts_on and sample.setup is not None and sample.setup.new_optimizer
        if past.loss is not None:
            self._losses.append(past.loss)
            self._seen += 1
            high = statistics.median(self._losses) > (self._back if self._by_loss else self._limit)
            high &= past.task.minimises
            if self._seen == _LOSSES and high and self._finding is None:
                self._by_loss = True
                self._open("loss", f"its loss is {self._losses[0]:.4g}, where it was {self._was:.4g}")
            elif self._seen == _LOSSES and self._new_optimizer and self._finding is None:
                self._open("optimizer", "its optimizer began with no state, such as Adam's moments")
            elif self._seen >= _LOSSES and (self._finding is None or (self._by_loss and not high)):
                self._left = 0
            if high and self._finding is not None:
                self._left = max(self._left, 1)
        elif self._by_loss:
            self._left = max(self._left, 1)
        # The old baselines would page for the same fault again, as a rise.
        past.outdated |= self._finding is not None and self._finding.severity == "critical" and not was_open
        return self._finding if self._left else None

    def _open(self, symptom: str, sign: str) -> None:
        """A new optimizer only warns: the weights are whole, and some scripts never save its state."""
        message = f"{self._resumed}, but {sign}. Check that the {_SYMPTOMS[symptom][0]} was loaded."
        severity: Severity = "warning" if symptom == "optimizer" else "critical"
        self._finding = Finding(severity, self._onset, message, clues={"symptom": symptom})

    causes: ClassVar = {
        "weights_not_restored": Cause(
            "The run resumed without its weights, or from another checkpoint.",
            "Stop it before it overwrites good checkpoints, and check the path and load_state_dict()'s result.",
        ),
        "schedule_not_restored": Cause(
            "The run resumed without its learning-rate schedule.",
            "Save and load the scheduler's and the optimizer's state. If it was planned, call monitor.rebaseline().",
        ),
        "optimizer_not_restored": Cause(
            "The run resumed without its optimizer's state, so it no longer follows the run that it continues.",
            "Save optimizer.state_dict() with the weights, and load it before the first step.",
        ),
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        yield _SYMPTOMS[evidence.facts.get("symptom", "loss")][1], ""
