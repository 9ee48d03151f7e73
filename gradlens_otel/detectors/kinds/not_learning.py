"""not_learning: a trainable layer gets no gradient, or no update."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Detector, Finding, Reasons, listed
from gradlens_otel.detectors.reasons import closed_activation, left_out
from gradlens_otel.records import Sample, named

_NOTHING = 1e-6  # of the highest learning rate, or as an update's share of the weights
_OVERRUN = 5000  # steps by which a run may outlast its schedule, if that is less than half of it
_OPTIMIZER = "the optimizer holds them, and steps before zero_grad()"
_FIRST_EPOCH = 5  # times `steps`: a warm-up that moves on once an epoch spends the first at 0
_SPENT = 0.01  # of the highest learning rate
_JUDGED_EVERY = 10  # steps


@dataclass
class NotLearning(Detector):
    """Experts and task heads sit out many steps, so a layer counts only after `steps` without a break."""

    steps: int = 200
    update_steps: int = 100  # between the first and the last of the readings that found no update

    def __post_init__(self) -> None:
        self._count = self._version = 0
        self._missing: tuple[str, ...] = ()
        # For each symptom, the layers that have it, and the count and step at which it began.
        self._absent: dict[str, tuple[int, int]] = {}
        self._zero: dict[str, tuple[int, int]] = {}
        self._still: dict[str, tuple[int, int]] = {}
        self._still_count = 0
        self._unheld = self._copies = frozenset[str]()
        self._no_rate: tuple[int, int] | None = None
        self._no_signal: tuple[int, int] | None = None  # a policy's whole gradient is 0
        self._had_signal = False

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if sample.setup is not None:
            self._unheld, self._copies = sample.setup.unheld, sample.setup.copies
        if past.gradient is None:
            return self._finding
        self._count += past.span
        now = (self._count, sample.step)
        if past.gradient:
            self._no_signal, self._had_signal = None, True
        elif past.task.training == "reinforcement":
            self._no_signal = self._no_signal or now
        rate, updates = sample.learning_rate, sample.layers.get("update_ratio")
        if rate is not None:
            # Some optimizers pick a rate of their own, and then the weights move all the same.
            moves = rate > _NOTHING * past.peak_rate or (updates and updates.values.max(initial=0) > _NOTHING)
            self._no_rate = None if moves else self._no_rate or now
        if sample.without_gradient != self._missing:
            self._missing = sample.without_gradient
            self._absent = {layer: self._absent.get(layer, now) for layer in self._missing}
        if past.layers.version != self._version:
            self._version = past.layers.version
            excused = past.fitted or past.task.training == "reinforcement"
            columns = () if excused else np.flatnonzero(past.layers.top == 0)
            zero = (past.layers.names[column] for column in columns)
            self._zero = {layer: self._zero.get(layer, now) for layer in zero}
        if updates is not None and sample.learning_rate != 0:
            names, ratios = updates
            unmoved = (names[index] for index in np.flatnonzero(ratios == 0))
            # Updates too small for the weights' precision are no fault once the run is over in all but name.
            spent = (sample.learning_rate or past.peak_rate) < _SPENT * past.peak_rate
            done = past.fitted or past.gradient == 0 or spent
            still = (layer for layer in unmoved if layer not in self._absent and layer not in self._copies)
            self._still = {one: self._still.get(one, now) for one in still if not done or one in self._still}
            self._still_count = self._count
        if self._count % _JUDGED_EVERY < past.span:
            self._judge(sample, past)
        return self._finding

    def _judge(self, sample: Sample, past: Baselines) -> None:
        step = sample.step
        if self._no_rate is not None:
            count, onset = self._no_rate
            # A log may round a small rate to 0, and then the loss still falls.
            long = self._count - count >= self.steps * (1 if past.peak_rate else _FIRST_EPOCH)
            if self._finding is None and long and step - onset > min(onset, _OVERRUN) and not past.falling:
                message = f"The learning rate has been 0, or next to it, since step {onset:,}, so nothing is learnt."
                self._finding = Finding("warning", onset, message, clues={"symptom": "rate"})
            if self._finding is not None:
                return
        if self._no_signal is not None and self._count - self._no_signal[0] >= self.steps:
            objective, onset = past.task.objective, self._no_signal[1]
            # A policy that has solved its task gets equal rewards too.
            solved = self._had_signal and (objective is None or objective.improving)
            if self._finding is None and not solved:
                message = f"The whole gradient has been exactly 0 since step {onset:,}, so nothing is learnt."
                self._finding = Finding("warning", onset, message, clues={"symptom": "no_advantage"})
            if self._finding is not None:
                return
        if not (self._absent or self._zero or self._still):
            self._finding = None
            return
        held = sample.updated and self._still.keys().isdisjoint(sample.unapplied)
        absent = {layer: since for layer, since in self._absent.items() if layer not in self._unheld}
        still = {layer: since for layer, since in self._still.items() if layer not in self._zero}
        unchanged = "The weights of {} have not changed since step {:,}"
        unchanged += ", though the optimizer holds them." if held else f"; check that {_OPTIMIZER}."
        for layers, until, symptom in (
            (absent, self._count - self.steps, "No gradient has reached {} since step {:,}."),
            (self._zero, self._count - self.steps, "The gradient of {} has been zero since step {:,}."),
            (still, self._still_count - self.update_steps, unchanged),
        ):
            if stuck := [layer for layer, (count, _) in layers.items() if count <= until]:
                if self._finding is None:
                    stuck.reverse()  # a cut in the graph starves all that comes before it
                    onset = layers[stuck[0]][1]
                    self._finding = Finding("warning", onset, symptom.format(listed(stuck), onset), stuck[0])
                return
        self._finding = None

    causes: ClassVar = {
        "cut_graph": Cause(
            "The layer is not connected to the loss.",
            "Look for a detach(), a no_grad block or an unused branch. If it is meant, set requires_grad_(False).",
        ),
        "no_advantage": Cause(
            "No sample is better than another, so the policy has nothing to learn from.",
            "Check that the rewards differ within a batch or a group, and that no mask removes every token.",
        ),
        "zero_gradient": Cause(
            "The layer is connected to the loss, but something multiplies its gradient by zero.",
            "Look for a mask, a gate or a loss weight of zero after it, and for inputs that are all zero.",
        ),
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        layer = evidence.incident.layer
        if evidence.facts.get("symptom") == "rate":
            yield "tiny_updates", ""
        elif evidence.facts.get("symptom") == "no_advantage":
            yield "no_advantage", ""
        elif layer in evidence.facts.get("without_gradient", ()):
            yield "cut_graph", f"There is no gradient at all in {named(layer or '')}."
        elif evidence.last_of("gradient_norm").get(layer or "") == 0:
            yield from closed_activation(evidence)
            yield "zero_gradient", ""
        yield from left_out(evidence, layer)
