"""protection records each action, and pages nobody. protection_trouble warns when those do not end the trouble."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Clues, Detector, Finding, Reasons
from gradlens_otel.records import Action, Sample

_GRACE = 15  # steps in which a rollback may yet undo the skips
_BACK = 0.3  # share by which a loss that has come back may be above what it was


@dataclass
class Protection(Detector):
    waits_for = ("actions",)

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if not sample.actions:
            return None
        # A step may have a skip and then a graver action.
        kind = next((one.kind for one in sample.actions if one.kind != "skip"), "skip")
        return Finding("info", sample.step, _told(sample.step, sample.actions), clues=Clues(symptom=kind))


@dataclass
class ProtectionTrouble(Detector):
    """The other detectors do not see a step that protection took care of, so this one answers for those."""

    skips: int = 5
    rollbacks: int = 3
    steps: int = 1000  # within which those count, and after which the warning ends
    waits_for = ("actions",)

    def __post_init__(self) -> None:
        self._skipped: list[int] = []  # steps
        self._rolled_back: list[int] = []
        self._last = self._in_a_row = 0
        self._given_up = False
        self._good_loss = math.inf  # by the steps before protection gave way

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        step, actions = sample.step, sample.actions
        if actions:
            self._note(step, actions)
        elif not (self._finding or self._skipped or self.doubt):
            return None
        elif sample.updated:
            self._in_a_row = 0
        if any(one.kind == "give_way" for one in actions) and past.losses.version:
            self._good_loss = min(self._good_loss, past.losses.high + _BACK * abs(past.losses.high))
        quiet = not self._given_up and not 0 <= step - self._last < self.steps
        if quiet and not past.frozen and past.losses.recent_median <= self._good_loss:
            self._finding, self._good_loss = None, math.inf
        self._skipped = [one for one in self._skipped if 0 <= step - one < self.steps]
        self._count(step - _GRACE)
        self.doubt = None
        if self._in_a_row > 1 or (self._finding is None and len(self._skipped) >= self.skips):
            self.doubt = f"Protection has skipped several updates, the last at step {self._last:,}."
        return self._finding

    def on_end(self, step: int, past: Baselines) -> Finding | None:
        self._count(step)
        return self._finding

    def _note(self, step: int, actions: Sequence[Action]) -> None:
        self._last, kinds = step, {one.kind for one in actions}
        self._in_a_row = self._in_a_row + 1 if kinds == {"skip"} else 0
        self._skipped += [step] * ("skip" in kinds)
        for onset in (one.onset for one in actions if one.onset is not None):
            self._skipped = [one for one in self._skipped if one < onset]
            self._rolled_back = [*(one for one in self._rolled_back if 0 < step - one < self.steps), step]
            if len(self._rolled_back) >= self.rollbacks and self._finding is None:
                times, first = len(self._rolled_back), self._rolled_back[0]
                self._warn(first, f"The run was rolled back {times} times from step {first:,} to {step:,}.")
        if (ends := [one for one in actions if one.kind in ("give_way", "give_up")]) and not self._given_up:
            self._given_up = "give_up" in kinds
            self._warn(step, _told(step, ends), "protection_gave_up")

    def _count(self, until: int) -> None:
        skipped = self._skipped
        if self._finding is None and len(skipped) >= self.skips and skipped[self.skips - 1] <= until:
            span = f"from step {skipped[0]:,} to {skipped[-1]:,}"
            self._warn(skipped[0], f"Protection skipped updates in {len(skipped)} steps {span}.")

    def _warn(self, onset: int, summary: str, cause: str = "repeated_protection") -> None:
        self._finding = self._finding or Finding("warning", onset, summary)
        self._finding.summary, self._finding.clues = summary, Clues(symptom=cause)

    causes: ClassVar = {
        "repeated_protection": Cause(
            "Updates keep being left out or undone, so the model does not learn from those batches.",
            "Mend or drop the batches of those steps. If they are meant, as a rare task's are, lower their "
            "weight or turn protect off.",
        ),
        "protection_gave_up": Cause(
            "Protection could not end the trouble, and no longer holds it back.",
            "Check the loss, and go back to a checkpoint from before its first action. After a planned "
            "change, call monitor.rebaseline().",
        ),
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        yield evidence.facts.get("symptom") or "repeated_protection", ""


def _told(step: int, actions: Sequence[Action]) -> str:
    return " ".join(f"At step {step:,}, {one.told}" for one in actions)
