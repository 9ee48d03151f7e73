"""stall: the training thread shows no sign of life. The only detector that runs on the clock."""

from collections import deque
from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from typing import Any, ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import USUAL_TIME_LIMIT, Cause, Clues, Detector, Finding, Reasons
from gradlens_otel.records import Activity, Sample

_HABIT = 3  # stalls of like length, after which such a gap is part of the loop
_MEMORY = 100  # times its length, for which a gap counts
_KEPT_STALLS = 20
DECLARED_FACTOR = 6.0


@dataclass
class Stall(Detector):
    """The limit follows the longest recent gap that was no stall, unless the setting `stall_after` fixes it."""

    least_seconds: float = USUAL_TIME_LIMIT
    gap_factor: float = 5.0
    declared_factor: float = DECLARED_FACTOR  # limits for start-up, compilation and declared phases
    fixed: InitVar[float | None] = None
    on_the_clock: ClassVar = True
    waits_for = ("time",)

    def __post_init__(self, fixed: float | None) -> None:
        self._fixed = fixed
        self._ticked = 0.0
        self._stepped = False  # since the last tick
        self._gaps: list[tuple[float, float]] = []  # each with the seconds for which it still counts
        self._stalls: deque[float] = deque(maxlen=_KEPT_STALLS)
        self._last: Activity | None = None
        self._resumed = float("-inf")

    @property
    def time_limit(self) -> float:
        return self._fixed or max(self.least_seconds, self.gap_factor * self._longest_gap())

    def state(self) -> dict[str, Any]:
        return {"longest_gap": self._longest_gap()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._remember(float(state.get("longest_gap", 0)))

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        """The next tick would end a stall too, but many steps later."""
        if self._finding is None:
            return None
        self._stepped |= bool(sample.step_seconds) and (sample.time or 0) > self._ticked
        return None if self._stepped else self._finding

    def on_tick(self, now: float, activity: Activity, step: int) -> Finding | None:
        self._ticked, self._stepped = now, False
        last, self._last = self._last, activity
        if activity.phase == "paused":
            self._resumed, self._finding = now, None
            return None
        if last is not None and activity.progress != last.progress:
            if not last.declared and last.phase != "paused":
                self._learn(activity.progress - max(last.progress, self._resumed))
            self._finding = None
        waited = now - max(activity.progress, self._resumed)
        limit = self.time_limit * (self.declared_factor if activity.declared else 1)
        if self._finding is None and waited > limit:
            span = f"{waited / 60:.0f} minutes" if waited >= 120 else f"{waited:.3g} seconds"
            when = f"after step {step:,}" if step else "before the first step"
            message = f"No progress for {span} {when}, in phase {activity.phase}."
            clues = Clues(phase=activity.phase, location=activity.location or "")
            self._finding = Finding("critical", step, message, clues=clues)
        if self._finding is not None:
            self._finding.worsen(waited, step)
        return self._finding

    def _longest_gap(self) -> float:
        return max(self._gaps, default=(0.0, 0.0))[0]

    def _remember(self, gap: float) -> None:
        self._gaps = [*(one for one in self._gaps if one[0] > gap), (gap, _MEMORY * gap)]

    def _learn(self, gap: float) -> None:
        stalled = gap > self.time_limit
        self._gaps = [(one, left - gap) for one, left in self._gaps if left > gap]
        if stalled:
            self._stalls.append(gap)
        if not stalled or sum(gap / 2 <= one <= 2 * gap for one in self._stalls) >= _HABIT:
            self._remember(gap)

    causes: ClassVar = {
        "hung_phase": Cause(
            "A declared phase does not end.",
            "Look at the line that the incident names; for a checkpoint, check the file system.",
        )
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        phase = evidence.facts.get("phase")
        if phase == "data":
            yield "data_loader", ""
        elif phase not in (None, "train", "startup"):
            yield "hung_phase", ""
