"""Decides when to take a snapshot and when to go back to one. Each rank judges its own steps, and all act alike."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gradlens_otel.catalog import BLOW_UPS
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.settings import DETECTORS
from gradlens_otel.detectors.task import TaskSettings
from gradlens_otel.protection.snapshots import TrainingSnapshot
from gradlens_otel.records import Action, Sample

TRIES = 3
RECOVERED_AFTER = 200  # calm steps, after which the tries count from 0 again
SHORTEST_GAP, LONGEST_GAP = 20, 1000  # steps between two snapshots
BUDGET = 0.01  # of the training time, for taking them
_NOT_FINITE = {"nonfinite": {"patience": 6}}  # a scaler may skip a few steps


class Vote(NamedTuple):
    """What a rank makes of a step. The highest of each field counts."""

    failed: float = 0.0
    trouble: float = 0.0  # the steps that it has lasted, once it calls for a rollback
    restless: float = 0.0  # the weights are in doubt
    outside: float = 0.0  # something has changed that no snapshot holds
    snapshot_seconds: float = 0.0
    step_seconds: float = 0.0


class _Saved(NamedTuple):
    step: int
    snapshot: TrainingSnapshot
    baselines: dict[str, Any]


class Rollback:
    """It has the monitor's own thresholds, so it acts in the step that would page, and on no run that would not.

    The older of two snapshots is replaced only once the steps since the newer have shown that one to be sound.
    """

    def __init__(self, training: str | None, detectors: Mapping[str, Any]) -> None:
        self.gap = SHORTEST_GAP
        self.given_up = False
        chosen = dict.fromkeys(DETECTORS, False) | dict.fromkeys(BLOW_UPS, True) | _NOT_FINITE
        chosen |= {kind: detectors[kind] for kind in BLOW_UPS if detectors.get(kind, True) is not True}
        self._detection = Detection(chosen, task_settings=TaskSettings(training))
        self._saved: list[_Saved] = []
        self._taken: int | None = None  # the step of the last snapshot, even if that is gone
        self._streak = range(0)  # the last steps in a row that had a skip
        self._skipping = False  # no update has gone through since
        self._tries = self._calm = self._judged = 0

    @property
    def is_young(self) -> bool:
        """It has judged too few steps to know a blow-up."""
        return self._judged < SHORTEST_GAP

    def judge(self, sample: Sample, skipped: bool, lasting: bool) -> Vote:
        """A streak of skips that ends by itself was of bad batches. One that is `lasting` is of bad weights."""
        detection, step, self._judged = self._detection, sample.step, self._judged + 1
        if skipped:
            self._streak, self._skipping = (
                range(self._streak.start if self._skipping else step, step + 1),
                True,
            )
            onset = min(self._streak.start, detection.rising_since() or step)
            return Vote(trouble=(step + 1 - onset) * lasting, restless=1)
        self._skipping &= sample.gradient_norm is None
        changes = detection.observe(sample)
        if onsets := [
            one.step for one in changes if one.severity == "critical" and one.resolved_step is None
        ]:
            onset = self._streak.start if min(onsets) == self._streak.stop else min(onsets)
            return Vote(trouble=max(1, step + 1 - onset), restless=1)
        return Vote(restless=self._skipping or detection.weights_in_doubt)

    def act(
        self,
        step: int,
        vote: Vote,
        take: Callable[[TrainingSnapshot | None], TrainingSnapshot | None],
        restore: Callable[[TrainingSnapshot], bool],
    ) -> Action | None:
        if vote.failed:
            return self._give_up("a snapshot could not be taken")
        if vote.snapshot_seconds and vote.step_seconds > 0:
            affordable = math.ceil(vote.snapshot_seconds / (BUDGET * vote.step_seconds))
            self.gap = min(LONGEST_GAP, max(SHORTEST_GAP, affordable))
        if vote.outside:
            self._saved = []
        if vote.trouble and self._saved:
            return self._go_back(step + 1 - int(vote.trouble), restore)
        self._calm = 0 if vote.restless or vote.outside else self._calm + 1
        if self._calm >= RECOVERED_AFTER:
            self._tries = 0
        fresh = self._taken is not None and 0 <= step - self._taken < self.gap
        if self._calm >= (1 if self._taken is None else 5) and not fresh:
            del self._saved[:-1]
            self._taken = step
            if (snapshot := take(self._saved[0].snapshot if self._saved else None)) is not None:
                self._saved.append(_Saved(step, snapshot, self._detection.state(with_incidents=False)))
        return None

    def _give_up(self, why: str) -> Action:
        self.given_up, self._saved = True, []
        return Action("give_up", f"protection stopped rolling back: {why}.", False)

    def _go_back(self, onset: int, restore: Callable[[TrainingSnapshot], bool]) -> Action:
        """The step before the first bad loss made the bad weights. A second try goes further back."""
        if self._tries >= TRIES:
            return self._give_up(f"the trouble came back after {TRIES} rollbacks")
        sound = [one for one in self._saved if one.step < onset - 1] or self._saved[:1]
        chosen = sound[0 if self._tries else -1]
        if not restore(chosen.snapshot):
            return self._give_up(f"the weights of step {chosen.step:,} could not be put back")
        self._detection.restore(chosen.baselines)
        del self._saved[self._saved.index(chosen) + 1 :]
        self._tries, self._calm, self._skipping, self._taken = self._tries + 1, 0, False, chosen.step
        told = f"the run went back to its weights of step {chosen.step:,}, for trouble since step {onset:,}."
        return Action("rollback", told, onset=onset - 1)
