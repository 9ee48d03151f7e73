"""Counts the time that brought the run no further. Each second has one reason."""

from collections.abc import Sequence

from gradlens_otel.detectors.detection import Detection
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.records import Sample


class LostTime:
    def __init__(self, detection: Detection) -> None:
        self.seconds = dict.fromkeys(("stall", "restart", "ruined"), 0.0)
        self._detection = detection
        self._stalled = 0.0

    def add(self, samples: Sequence[Sample]) -> None:
        if (onset := self._detection.incident_tracker.harmed_since) is not None:
            self.seconds["ruined"] += sum(one.step_seconds or 0.0 for one in samples if one.step >= onset)

    def tick(self) -> None:
        stall = self._detection.detectors.findings.get("stall")
        before, self._stalled = self._stalled, (stall and stall.peak) or 0.0
        self.seconds["stall"] += max(0.0, self._stalled - before)

    def resume(self, last: Attempt, before_last: Attempt | None, now: float, redone: float) -> None:
        """`redone` is what the steps took that are now done again, some of which were counted as ruined."""
        earlier = before_last.lost_seconds.get("ruined", 0) if before_last else 0
        counted = last.lost_seconds.get("ruined", 0) - earlier
        for reason in self.seconds:
            self.seconds[reason] += last.lost_seconds.get(reason, 0.0)
        self.seconds["restart"] += max(0.0, now - last.updated) + max(0.0, redone - max(0.0, counted))
