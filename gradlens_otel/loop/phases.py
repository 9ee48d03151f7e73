"""Where the loop is, where its time went, and how long each step took."""

import time
from collections.abc import Callable
from typing import NamedTuple

from gradlens_otel.guard import Guard
from gradlens_otel.loop.names import shortened

STARTUP, TRAIN, DATA, PAUSED, OTHER = "startup", "train", "data", "paused", "other"
CHECKPOINT = "checkpoint"
MOST_PHASES = 16  # further names are counted as OTHER, which bounds the series


class Position(NamedTuple):
    """Replaced as a whole, so that other threads can read it without a lock."""

    phase: str
    since: float
    seconds: dict[str, float]  # spent in each phase before `since`
    declared: bool  # start-up or a user's phase, which may take long
    progress: float  # the last step, or the last start or end of a declared phase

    def totals(self, now: float) -> dict[str, float]:
        return self.seconds | {self.phase: self.seconds[self.phase] + max(0.0, now - self.since)}


class Phases:
    """Kept by the training thread. Phases nest, and time goes to the innermost."""

    def __init__(self, guard: Guard, clock: Callable[[], float] = time.monotonic) -> None:
        self._guard = guard
        self._clock = clock
        now = clock()
        self.position = Position(STARTUP, now, dict.fromkeys((STARTUP, TRAIN, DATA), 0.0), True, now)
        self._open: list[str] = []
        self._around_steps = 0  # a phase that is open at a step, such as an epoch, is part of the steps
        self.started = False
        self._step_seconds = 0.0

    def enter(self, name: str) -> str:
        """Gives the name to pass to `leave`."""
        if name not in self.position.seconds and name != PAUSED:
            name = self._admit(name)
        self._open.append(name)
        self._move(progress=name != DATA)
        return name

    def leave(self, name: str) -> None:
        if name in self._open:
            del self._open[len(self._open) - 1 - self._open[::-1].index(name)]
            self._around_steps = min(self._around_steps, len(self._open))
            self._move(progress=name != DATA)

    def step(self) -> float | None:
        """End a step, and give its duration. The first has none, since it includes the start-up."""
        started, self.started = self.started, True
        self._around_steps = len(self._open)
        if started and not self._open:  # the usual case, made short
            now, last = self._clock(), self.position
            totals = last.seconds.copy()
            totals[TRAIN] += now - last.since
            self._step_seconds += now - last.since
            self.position = Position(TRAIN, now, totals, False, now)
        else:
            self._move(progress=True)
        seconds, self._step_seconds = self._step_seconds, 0.0
        return seconds if started else None

    def _admit(self, name: str) -> str:
        name = shortened(name.encode(errors="replace").decode(), "names of phases", self._guard)
        if name in self.position.seconds or len(self.position.seconds) < MOST_PHASES:
            return name
        message = f"there may be {MOST_PHASES} phases, so {name[:40]!r} and later ones count as {OTHER!r}."
        self._guard.status.say_once("phases", message)
        return OTHER

    def _move(self, progress: bool) -> None:
        now, last = self._clock(), self.position
        if not last.declared:
            self._step_seconds += now - last.since
        phase = TRAIN if self.started else STARTUP
        declared = not self.started
        if self._open:
            phase = PAUSED if PAUSED in self._open else self._open[-1]
            declared |= bool(set(self._open[self._around_steps :]) - {DATA})
        seconds = last.totals(now)
        seconds.setdefault(phase, 0.0)
        self.position = Position(phase, now, seconds, declared, now if progress else last.progress)
