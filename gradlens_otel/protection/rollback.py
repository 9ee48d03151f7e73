"""Decides when to take a snapshot and when to go back to one. Its inputs are the same on every rank."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gradlens_otel.catalog import BLOW_UPS
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.settings import DETECTORS
from gradlens_otel.detectors.task import TaskSettings
from gradlens_otel.protection.outliers import STREAK
from gradlens_otel.protection.snapshots import TrainingSnapshot
from gradlens_otel.records import Action, Sample

TRIES = 3
RECOVERED_AFTER = 200  # calm steps, after which the tries count from 0 again
SHORTEST_GAP, LONGEST_GAP = 20, 1000  # steps between two snapshots
BUDGET = 0.01  # of the training time, for taking them

# The detectors that would page, each a little quicker, so that the run is saved first.
_QUICKER: dict[str, Any] = dict.fromkeys(DETECTORS, False) | {
    "loss_divergence": {"patience": 4, "creep": 0.45},
    "exploding_gradients": {"patience": 4, "creep_factor": 18},
    "nonfinite": {"patience": 6},  # a scaler may skip a few steps
}


class _Saved(NamedTuple):
    snapshot: TrainingSnapshot
    baselines: dict[str, Any]


class Rollback:
    """The older of two snapshots is replaced only once the steps since the newer have shown that one to be sound."""

    def __init__(self, training: str | None) -> None:
        self.gap = SHORTEST_GAP
        self.given_up = False
        self._detection = Detection(_QUICKER, task_settings=TaskSettings(training))
        self._saved: list[_Saved] = []
        self._skipped: list[Sample] = []  # the present streak
        self._streak = range(0)  # the steps of the last that ended
        self._tries = self._calm = 0

    def pace(self, snapshot_seconds: float, step_seconds: float) -> None:
        if snapshot_seconds and step_seconds > 0:
            affordable = math.ceil(snapshot_seconds / (BUDGET * step_seconds))
            self.gap = min(LONGEST_GAP, max(SHORTEST_GAP, affordable))

    def observe(
        self,
        sample: Sample,
        skipped: bool,
        take: Callable[[], TrainingSnapshot | None],
        restore: Callable[[TrainingSnapshot], object],
    ) -> Action | None:
        if self.given_up:
            return None
        detection = self._detection
        changes = [change for one in self._to_judge(sample, skipped) for change in detection.observe(one)]
        if trouble := [one.step for one in changes if one.kind in BLOW_UPS and one.severity == "critical"]:
            onset = self._streak.start if min(trouble) == self._streak.stop else min(trouble)
            return self._go_back(onset, sample.step, restore)
        self._calm = 0 if skipped or detection.rising_since() is not None else self._calm + 1
        if self._calm >= RECOVERED_AFTER:
            self._tries = 0
        fresh = self._saved and 0 <= sample.step - self._saved[-1].snapshot.step < self.gap
        if self._calm >= (5 if self._saved else 1) and not fresh:
            del self._saved[:-1]
            if (snapshot := take()) is not None:
                self._saved.append(_Saved(snapshot, detection.state(with_incidents=False)))
        return None

    def give_up(self) -> None:
        self.given_up, self._saved = True, []

    def _to_judge(self, sample: Sample, skipped: bool) -> list[Sample]:
        """A streak of skips that ends by itself was of bad batches. One that lasts may be of bad weights."""
        if skipped:
            self._skipped.append(sample)
            if len(self._skipped) < STREAK:
                return []
        held, self._skipped = self._skipped, []
        if held and not skipped:
            self._streak = range(held[0].step, sample.step)
        return held if skipped else [sample]

    def _go_back(self, onset: int, step: int, restore: Callable[[TrainingSnapshot], object]) -> Action | None:
        """The step before the first bad loss made the bad weights. A second try goes further back."""
        sound = [one for one in self._saved if one.snapshot.step < onset - 1] or self._saved[:1]
        if not sound or self._tries >= TRIES:
            self.give_up()
            return None
        chosen = sound[0 if self._tries else -1]
        restore(chosen.snapshot)
        self._detection.restore(chosen.baselines)
        del self._saved[self._saved.index(chosen) + 1 :]
        self._tries, self._calm = self._tries + 1, 0
        told = f"the run went back to its weights of step {chosen.snapshot.step:,}, for trouble since step {onset:,}."
        return Action("rollback", told, onset=min(onset - 1, step))
