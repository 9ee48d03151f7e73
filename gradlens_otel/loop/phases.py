"""Where the loop is: starting, training, waiting for data, evaluating, or in a phase that the user has named."""

from typing import NamedTuple

from gradlens_otel.catalog.parts import DATA, EVAL, OTHER
from gradlens_otel.guard import Guard
from gradlens_otel.loop.names import shortened
from gradlens_otel.loop.stopwatch import STARTUP, TRAIN, Book, Stopwatch

PAUSED = "paused"
MOST_PHASES = 16  # further names are counted as OTHER, which bounds the series


class Position(NamedTuple):
    """Replaced as a whole, so that other threads can read it without a lock."""

    phase: str
    declared: bool  # start-up or a user's phase, which may take long


_TRAINING, _WAITING = (
    Position(TRAIN, False),
    Position(DATA, False),
)  # these objects, while no other phase is open


class Phases:
    """Kept by the training thread. Phases nest, and time goes to the innermost."""

    def __init__(self, stopwatch: Stopwatch, guard: Guard, now: float) -> None:
        self.position = Position(STARTUP, True)
        self.progress = now  # the last step, or the last start or end of a declared phase
        self.started = False
        self.evaluating = False  # as the loop shows, and nobody has declared. A hang there is no less urgent
        self.apart = False  # in a phase that is no part of a step
        self._data_part = DATA  # as what a wait for data is booked
        self._stopwatch, self._guard = stopwatch, guard
        self._names = {STARTUP, TRAIN, DATA}
        self._open: list[str] = []
        self._around_steps = 0  # a phase that is open at a step, such as an epoch, is part of the steps

    def enter(self, name: str) -> str:
        """Gives the name to pass to `leave`."""
        if name not in self._names and name != PAUSED:
            self._names.add(name := self._admit(name))
        self._open.append(name)
        self._move(progress=name != DATA)
        return name

    def leave(self, name: str) -> None:
        if name in self._open:
            del self._open[len(self._open) - 1 - self._open[::-1].index(name)]
            self._around_steps = min(self._around_steps, len(self._open))
            self._move(progress=name != DATA)

    def begin_wait(self, part: str) -> None:
        """For a training batch. As `enter(DATA)`, made short for the usual case."""
        usual, self.evaluating, self._data_part = self.position is _TRAINING, False, part
        self._open.append(DATA)
        if usual:
            self.position = _WAITING
            self._stopwatch.switch(DATA, part, False)
        else:
            self._move(progress=False)

    def end_wait(self) -> None:
        self._data_part = DATA
        if self.position is _WAITING:
            self._open.pop()
            self.position = _TRAINING
            self._stopwatch.switch(TRAIN, None, False)
        else:
            self.leave(DATA)

    def evaluate(self, evaluating: bool) -> None:
        if evaluating != self.evaluating:
            self.evaluating = evaluating
            self._move(progress=False)

    def step(self) -> Book | None:
        """End a step, and give its times. The first has none, since it includes the start-up."""
        started, self.started, self._around_steps = self.started, True, len(self._open)
        if self._open or self.evaluating or not started:
            self.evaluating = False
            times, self.progress = self._stopwatch.end_step(*self._place())
        else:  # the usual case, made short
            times, self.progress = self._stopwatch.end_step(TRAIN, None, False)
        return times if started else None

    def _admit(self, name: str) -> str:
        name = shortened(name.encode(errors="replace").decode(), "names of phases", self._guard)
        if name in self._names or len(self._names) < MOST_PHASES:
            return name
        message = f"there may be {MOST_PHASES} phases, so {name[:40]!r} and later ones count as {OTHER!r}."
        self._guard.status.say_once("phases", message)
        return OTHER

    def _move(self, progress: bool) -> None:
        now = self._stopwatch.switch(*self._place())
        if progress:
            self.progress = now

    def _place(self) -> tuple[str, str | None, bool]:
        """Sets the position. Gives the phase, as what its time is booked, and whether that is apart from the steps."""
        declared = [name for name in self._open[self._around_steps :] if name != DATA]
        if PAUSED in self._open:
            phase = cover = PAUSED
        elif declared:
            phase, cover = self._open[-1], declared[-1]
        elif self.evaluating:
            phase = cover = EVAL
        else:
            phase = self._open[-1] if self._open else TRAIN if self.started else STARTUP
            cover = "" if self.started else STARTUP
        self.position, self.apart = (
            Position(phase, bool(declared) or not self.started),
            cover not in ("", STARTUP),
        )
        if self.position == _TRAINING and not self._open:
            self.position = _TRAINING
        return (phase, cover, True) if cover else (phase, self._data_part if phase == DATA else None, False)
