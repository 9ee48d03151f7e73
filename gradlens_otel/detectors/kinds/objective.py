"""objective_decline and overfitting: the metric that says whether the run succeeds has become worse."""

from dataclasses import dataclass
from typing import ClassVar

from gradlens_otel.detectors.baselines.objective import FEW, Objective
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Cause, Clues, Detector, Finding
from gradlens_otel.detectors.reasons import rate_jumped
from gradlens_otel.records import Sample

_LONGEST_WAIT = 50  # values
_WAIT_PART = 10  # of the values so far
_LOSS_FELL, _OF_GAIN = 0.05, 0.05  # shares that overfitting needs
_CLEAR_GAIN, _MOST_OF_IT = 0.25, 0.75  # shares of the best value


class _Worsening(Detector):
    """It opens once the objective has been too far from its best for a tenth of its values."""

    waits_for = ("custom", "losses")

    def __post_init__(self) -> None:
        self._version: object = None
        self._since = 0

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        objective = past.task.objective
        if objective is None or self._version == (version := (objective.name, objective.version)):
            return self._finding
        self._version = version
        if self._finding is not None:
            if not objective.count or objective.lost < self._margin(objective) / 2:
                self._finding, self._since = None, 0
        elif objective.count and self._applies(objective, past) and objective.lost > self._margin(objective):
            self._since = self._since or objective.count
            if self._is_sure(objective):
                self._finding = self._tell(objective, sample.step)
        else:
            self._since = 0
        return self._finding

    def _is_sure(self, objective: Objective) -> bool:
        return objective.count - self._since >= min(max(1, objective.count // _WAIT_PART), _LONGEST_WAIT)

    def _tell(self, objective: Objective, step: int) -> Finding:
        best, now = objective.sign * objective.best_value, objective.sign * objective.level
        way = "fallen" if objective.sign > 0 else "risen"
        change = f"has {way}"
        if objective.averaged:
            change = f"its mean has {way} from {objective.sign * objective.best:.4g}"
        message = (
            f"{objective.name} was best at step {objective.best_step:,}, at {best:.4g}, "
            f"and {change} to {now:.4g} by step {step:,}{self._more(objective)}."
        )
        clues = Clues(best_step=objective.best_step)
        return Finding("warning", objective.best_step, message, None, now, step, clues=clues)

    def _applies(self, objective: Objective, past: Baselines) -> bool:
        return True

    def _margin(self, objective: Objective) -> float:
        raise NotImplementedError

    def _more(self, objective: Objective) -> str:
        raise NotImplementedError


@dataclass
class Overfitting(_Worsening):
    rise: float = 0.1  # share of the best value
    deviations: float = 3.0

    def _applies(self, objective: Objective, past: Baselines) -> bool:
        fell = objective.loss < objective.loss_at_best - _LOSS_FELL * abs(objective.loss_at_best)
        return objective.held_out and past.task.minimises and fell

    def _margin(self, objective: Objective) -> float:
        # The bend at the best value is no noise, and among a few evaluations it would pass for that.
        few = objective.count <= FEW and (objective.worsening > 1 or self._finding is not None)
        return max(self._least(objective), 0.0 if few else self.deviations * objective.noise)

    def _least(self, objective: Objective) -> float:
        return max(self.rise * abs(objective.best), _OF_GAIN * objective.gain)

    def _is_sure(self, objective: Objective) -> bool:
        return (objective.count <= FEW and objective.worsening > 1) or super()._is_sure(objective)

    def on_end(self, step: int, past: Baselines) -> Finding | None:
        """One bad value may be a blip, but not once it is the last, and so the model's that is kept."""
        objective = past.task.objective
        if self._finding or not objective or not self._applies(objective, past):
            return None
        worse = 1 < objective.count <= FEW and objective.lost > 2 * self._least(objective)
        return self._tell(objective, step) if worse else None

    def _more(self, objective: Objective) -> str:
        return f", while the training loss fell from {objective.loss_at_best:.4g} to {objective.loss:.4g}"

    causes: ClassVar = {
        "overfitting": Cause(
            "The model is learning its training data by heart.",
            "Use the best step's checkpoint. To go further, add data or regularisation, or train for fewer epochs.",
        )
    }


@dataclass
class ObjectiveDecline(_Worsening):
    lost_share: float = 0.6  # of the gain
    deviations: float = 5.0

    def _margin(self, objective: Objective) -> float:
        """Young policies wander, so without a clear gain most of the value itself must go."""
        noise = self.deviations * objective.error
        gained = objective.gain > max(noise, _CLEAR_GAIN * abs(objective.best))
        return max(noise, self.lost_share * objective.gain if gained else _MOST_OF_IT * abs(objective.best))

    def _more(self, objective: Objective) -> str:
        return f"; it began at {objective.sign * objective.first:.4g}"

    reasons = staticmethod(rate_jumped)
