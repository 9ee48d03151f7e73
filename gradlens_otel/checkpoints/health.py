"""The run's latest checkpoints, and which of them are safe to go back to."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gradlens_otel.checkpoints.advice import to_resume
from gradlens_otel.records import Checkpoint, FileState, Holds

_KEPT = 200


class Checkpoints:
    def __init__(self, now: float = 0.0) -> None:
        self.saved: list[Checkpoint] = []
        self.changed: deque[Checkpoint] = deque(maxlen=1000)  # for the run store to take
        self.gaps: deque[float] = deque(maxlen=5)  # seconds for which the latest ones were waited
        self.since = now  # of the last one, or of this process's start, on the monotonic clock
        self._unusual = range(0)  # the latest run of unusual steps, and the few that may follow it

    def add(self, checkpoint: Checkpoint, now: float) -> None:
        self._overwrite(checkpoint.path, checkpoint.time)
        if len(self.saved) >= _KEPT:  # the last healthy one must outlast any number of others
            self.saved.remove(next((old for old in self.saved if old.lost or not old.healthy), self.saved[0]))
        self.saved.append(checkpoint)
        self.changed.append(checkpoint)
        if self.since:
            self.gaps.append(now - self.since)
        self.since = now

    def revise(self, time: float, path: str, holds: Holds, written: bool) -> None:
        """The one that was saved at `time` has been completed, or renamed."""
        self._overwrite(path, time)
        for place, one in enumerate(self.saved):
            if one.time == time:
                file = "unchecked" if written else "incomplete"
                self._change(place, path=path, holds=holds, file=file, stamp="")

    def follow_files(self, found: Mapping[float, tuple[FileState, str]]) -> None:
        last_at = {one.path: one.time for one in self.saved}
        for place, one in enumerate(self.saved):
            if one.time in found and last_at[one.path] == one.time:
                self._change(place, file=found[one.time][0], stamp=found[one.time][1])

    def note_unusual(self, suspect: int, step: int, gap: int) -> None:
        """`step` was unusual, and puts the weights from `suspect` on in doubt. It joins those up to `gap` before it."""
        joins = self._unusual.stop - 1 - gap <= step < self._unusual.stop
        self._unusual = range(self._unusual.start if joins and self._unusual else suspect, step + gap + 1)

    def spoil_before_blow_up(self, onset: int) -> None:
        """The unusual steps that led up to it, such as the few before a NaN, count as part of it."""
        self.spoil(min(self._unusual.start, onset) if onset < self._unusual.stop else onset)

    def spoil(self, onset: int) -> None:
        """Trouble is found some steps after it begins, and a checkpoint may have been saved in between."""
        for place, checkpoint in enumerate(self.saved):
            if checkpoint.step >= onset:
                self._change(place, healthy=False)

    def rewind(self, step: int) -> None:
        """The run does `step` again, so what was saved from there on belongs to steps that it gave up."""
        self.saved = [one for one in self.saved if one.step < step]

    def last_healthy(self) -> Checkpoint | None:
        return to_resume(self.saved)

    def _overwrite(self, path: str, time: float) -> None:
        """A path that is written again no longer holds what it did."""
        for place, old in enumerate(self.saved):
            if old.path == path and old.time != time:
                self._change(place, file="overwritten")

    def _change(self, place: int, **fields: Any) -> None:
        if any(getattr(self.saved[place], name) != value for name, value in fields.items()):
            self.saved[place] = replace(self.saved[place], **fields)
            self.changed.append(self.saved[place])
