"""setup_mistake: the loop itself shows that it cannot train as meant."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gradlens_otel.detectors.baselines.objective import Objective
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Detector, Finding, Reasons, listed
from gradlens_otel.records import Sample, Setup

_SURE = 5  # looks at the loop that agree
_WARMING = 1.1  # growth of the learning rate that starts the wait again
_UNDECAYED = 0.5  # share of the highest learning rate


@dataclass
class SetupMistake(Detector):
    """Each sign is keyed by the name of its cause, and holds its first step and its message."""

    uncleared_steps: int = 30
    least_update: float = 1e-6  # of the median layer's size
    slow_steps: int = 300
    waits_for = ("setup", "custom", "losses")

    def __post_init__(self) -> None:
        self._signs: dict[str, Finding] = {}
        self._streaks: dict[str, tuple[int, int]] = {}  # length and first step
        self._setup: Setup | None = None
        self._rate = 0.0

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        setup = self._setup = sample.setup or self._setup
        if setup is not None:
            self._judge_loop(setup, sample, past)
        if (objective := past.task.objective) is not None and objective.held_out:
            if objective.unusable < 2:
                self._signs.pop("broken_evaluation", None)
            elif "broken_evaluation" not in self._signs:
                self._signs["broken_evaluation"] = _broken_evaluation(objective)
        if self._finding is None or self._finding.clues["symptom"] not in self._signs:
            self._finding = next(iter(self._signs.values()), None)
        return self._finding

    def on_end(self, step: int, past: Baselines) -> Finding | None:
        objective = past.task.objective
        never = objective is not None and objective.held_out and objective.unusable and not objective.count
        return _broken_evaluation(objective) if objective and never and not self._finding else None

    def _judge_loop(self, setup: Setup, sample: Sample, past: Baselines) -> None:
        step = sample.step
        if sample.setup is not None:
            if self._lasts("nothing_trainable", not setup.trainable, step, _SURE):
                self._tell("nothing_trainable", "No parameter of the optimizer has requires_grad")
            in_eval = setup.in_eval and past.task.training != "reinforcement"
            if self._lasts("left_in_eval", in_eval, step, _SURE):
                message = "The model is trained in eval() mode. Call model.train() before the pass"
                self._tell("left_in_eval", message)
        if sample.updated and (sample.gradients_kept or "gradients_not_cleared" in self._streaks):
            # A second network's backward pass, or a layer that no optimizer holds, rightly leaves gradients.
            kept = sample.gradients_kept and setup.optimizers == 1 and not setup.unheld
            if self._lasts("gradients_not_cleared", kept, step, self.uncleared_steps):
                message = "Gradients are never cleared. Call zero_grad() after the update"
                self._tell("gradients_not_cleared", message)
        if sample.layers and (updates := sample.layers.get("update_ratio")) is not None and updates.names:
            self._judge_updates(updates.as_dict(), setup, sample, past)

    def _judge_updates(self, ratios: dict[str, float], setup: Setup, sample: Sample, past: Baselines) -> None:
        if sample.gradients is None:
            return
        norms, step = sample.gradients.as_dict(), sample.step
        suspects = setup.unheld - setup.copies
        left_out = [one for one, ratio in ratios.items() if not ratio and one in suspects and norms.get(one)]
        # Master weights are in an optimizer in the layers' place, and stand still only if all do.
        proven = bool(left_out) and (sample.learning_rate is not None or setup.optimizers > 0)
        if self._lasts("not_in_optimizer", proven, step, _SURE):
            message = f"No optimizer holds {listed(left_out)}, so the gradient there is never applied. Add or freeze it"
            self._tell("not_in_optimizer", message, left_out[0])
        if not (rate := sample.learning_rate):
            return
        moved = [ratio for name, ratio in ratios.items() if name not in setup.unheld and norms.get(name)]
        usual = float(np.median(moved)) if moved else np.inf
        stuck = usual < self.least_update and not (past.learning or past.falling)
        slow = stuck and rate >= _UNDECAYED * past.peak_rate
        if rate > _WARMING * self._rate:
            slow, self._rate = False, rate
        lasts = self._lasts("tiny_updates", slow, step, 2)
        if lasts and step - self._streaks["tiny_updates"][1] >= self.slow_steps:
            change = f"changes the median layer by {usual:.0e} of its size"
            remedy = "Raise the rate of the optimizer"
            if not usual:
                change = "leaves the median layer as it was"
                remedy = "Look for zero_grad() before step(), or a rate too small for the weights' precision"
            message = f"At a learning rate of {rate:.3g}, a step {change}, and the loss does not fall"
            self._tell("tiny_updates", f"{message}. {remedy}")

    def _lasts(self, cause: str, shown: bool, step: int, needed: int) -> bool:
        if not shown:
            self._streaks.pop(cause, None)
            self._signs.pop(cause, None)
            return False
        length, first = self._streaks.get(cause, (0, step))
        self._streaks[cause] = (length + 1, first)
        return length + 1 >= needed and cause not in self._signs

    def _tell(self, cause: str, message: str, layer: str | None = None) -> None:
        finding = self._signs[cause] = Finding("warning", self._streaks[cause][1], f"{message}.", layer)
        finding.clues["symptom"] = cause
        if self._setup is not None and self._setup.location:
            finding.clues["location"] = self._setup.location

    causes: ClassVar = {
        "nothing_trainable": Cause(
            "Every parameter is frozen.",
            "Call requires_grad_(True) on what should learn. When loading an adapter, pass is_trainable=True.",
        ),
        "broken_evaluation": Cause(
            "The evaluation gives NaN or infinity, so nothing shows how the model does on held-out data.",
            "Look for a held-out batch that is empty, has every label masked, or overflows in half precision.",
        ),
        "left_in_eval": Cause(
            "The model trains in eval() mode, so dropout is off and batch statistics stand still.",
            "Call model.train() after each evaluation, and after from_pretrained().",
        ),
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        yield evidence.facts["symptom"], ""


def _broken_evaluation(objective: Objective) -> Finding:
    onset = objective.unusable_since
    message = f"{objective.name} has not been finite at any evaluation since step {onset:,}."
    return Finding("warning", onset, message, clues={"symptom": "broken_evaluation"})
