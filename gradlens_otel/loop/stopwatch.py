"""Books each stretch of time to a phase, and to a part of its step. On a GPU, the device's clock gives its length."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gradlens_otel.catalog.parts import (
    BACKWARD,
    COMPILE,
    DATA,
    EPOCH_START,
    FORWARD,
    GC,
    OPTIMIZER,
    OTHER,
    RANKS,
)
from gradlens_otel.guard import Guard
from gradlens_otel.torch_access.device_clock import DeviceClock
from gradlens_otel.torch_access.hooks.internals import no_compile
from gradlens_otel.torch_access.pauses import Pauses
from gradlens_otel.torch_access.waits import Waits

STARTUP, TRAIN = "startup", "train"
WHOLE = "whole"  # a step's book has this entry once it is complete. NaN if its time is not known

Book = defaultdict[str, float]
Stretch = tuple[str, Book, str, float]  # its phase, where it is booked and under which name, and its start

_DRIFT = 1.001  # by which the two clocks may differ


class _Lap(NamedTuple):
    stretch: Stretch
    host_seconds: float
    pauses: tuple[float, float]  # for garbage and for the compiler
    ended: Book | None  # of the step that ends with it


class Stopwatch:
    """The training thread keeps it, and any may call `phase_seconds` and `seconds_apart`.

    The device reaches a mark when it has done all that was queued before. So a stretch in which the host queues
    nothing, such as the wait for a batch, lasts only as long as the device had nothing to do.
    """

    def __init__(
        self, pauses: Pauses, waits: Waits, guard: Guard, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.part = OTHER  # where the loop is, whatever covers that
        self.splits = True  # one clock shows all of the model's work
        self.step_seconds: float | None = None  # of the latest step whose time is known
        self.device: DeviceClock[_Lap] | None = None
        self._pauses, self._waits, self._guard, self._clock = pauses, waits, guard, clock
        self._phases: Book = defaultdict(float, dict.fromkeys((STARTUP, TRAIN, DATA), 0.0))
        self._apart: Book = defaultdict(float)
        self._step: Book = defaultdict(float)
        self._open: Stretch = (STARTUP, self._apart, STARTUP, clock())
        self._covered = True
        self._counted = (0.0, 0.0, 0.0)
        self._lag = self._waited = 0.0  # on a device: how far it is behind, and its waits since the last lap
        self._shown: dict[int, dict[str, float]] = {}

    def use_device(self, device: int) -> None:
        if self.device is None or self.device.device != device:
            self.device = self._waits.clock = DeviceClock(device)
            self._step[WHOLE] = math.nan

    @no_compile
    def mark(self, part: str, instead: str | None = None) -> None:
        """Another part begins. The stretch that ends is booked as `instead`, if that is given."""
        self.part = part
        if self._covered:
            return
        phase, book, name, since = self._open
        now = self._clock()
        self._open = (phase, book, part, now)
        if self.device is None:
            self._phases[phase] += now - since
            book[instead or name] += now - since
        else:
            self._lap((phase, book, instead or name, since), now, None)

    def switch(self, phase: str, cover: str | None, apart: bool) -> float:
        """Another phase begins. Its time is booked as `cover`, if there is one, and `apart` from the steps."""
        ended, now, self._covered = self._open, self._clock(), cover is not None
        self._open = (phase, self._apart if apart else self._step, cover or self.part, now)
        if self.device is not None:
            self._lap(ended, now, None)
            return now
        self._phases[ended[0]] += now - ended[3]
        ended[1][ended[2]] += now - ended[3]
        if apart or ended[1] is self._apart:
            self._count_inner(ended[1])
        return now

    def end_step(self, phase: str, cover: str | None, apart: bool) -> tuple[Book, float]:
        """Gives the step's book, which on a device is filled later, and the time."""
        (last, book, name, since), step, now = self._open, self._step, self._clock()
        name = OTHER if name == FORWARD and book is step else name  # no backward pass has followed
        self._step, self.part, self._covered = defaultdict(float), OTHER, cover is not None
        self._open = (phase, self._apart if apart else self._step, cover or OTHER, now)
        if self.device is None:
            self._phases[last] += now - since
            book[name] += now - since
            self._count_inner(book)
            self._complete(step)
        else:
            self._lap((last, book, name, since), now, step)
            self._guard(self.device.follow_stream)
            self._waits.end_step(self.step_seconds or 0.0)
        return step, now

    def poll(self) -> bool:
        """Book what the device has finished. True if more is to come."""
        if self.device is None or not self.device.pending:
            return False
        for seconds, lap in self._guard(self.device.poll) or ():
            if isinstance(lap, _Lap):
                self._book(lap, seconds)
            else:
                self._waits.add(seconds * lap)
                self._waited += seconds * lap
        return bool(self.device.pending)

    def phase_seconds(self, now: float) -> dict[str, float]:
        return self._so_far(self._phases, now)

    def seconds_apart(self, now: float) -> dict[str, float]:
        """Of the phases that are no part of a step."""
        return self._so_far(self._apart, now)

    def _so_far(self, book: Book, now: float) -> dict[str, float]:
        """In this order, a mark that comes meanwhile can only make a total too small, and those never fall."""
        totals, shown = dict(book), self._shown.get(id(book), {})
        phase, open_book, name, since = self._open
        if book is self._phases or book is open_book:
            name = phase if book is self._phases else name
            totals[name] = totals.get(name, 0.0) + (max(0.0, now - since) if self.device is None else 0.0)
        totals |= {name: seconds for name, seconds in shown.items() if seconds > totals.get(name, -1)}
        self._shown[id(book)] = totals
        return totals

    def _count_inner(self, book: Book) -> None:
        before, waits = self._counted, self._waits
        self._counted = now = (
            self._pauses.gc_seconds[0],
            self._pauses.compile_seconds,
            waits.timed + waits.sampled,
        )
        if now != before and book is not self._apart:
            for part, total, earlier in zip((GC, COMPILE, RANKS), now, before, strict=True):
                if total > earlier:
                    book[part] += total - earlier

    def _lap(self, stretch: Stretch, now: float, ended: Book | None) -> None:
        before, self._counted = self._counted, (self._pauses.gc_seconds[0], self._pauses.compile_seconds, 0.0)
        pauses = (self._counted[0] - before[0], self._counted[1] - before[1])
        if self.device is None or not self._guard(
            self.device.lap, _Lap(stretch, now - stretch[3], pauses, ended)
        ):
            for step in (self._step, ended):
                if step is not None:
                    step[WHOLE] = math.nan
        self.poll()

    def _book(self, lap: _Lap, seconds: float) -> None:
        phase, book, name, _ = lap.stretch
        self._phases[phase] += seconds
        book[name] += seconds
        # A pause of the host costs nothing while the device works off its queue.
        inner = (lap.pauses[0] - self._lag, lap.pauses[1] - self._lag, self._waited)
        for part, lost in zip((GC, COMPILE, RANKS), inner, strict=True):
            if lost > 0 and book is not self._apart:
                book[part] += lost
        self._lag, self._waited = max(0.0, self._lag + seconds - _DRIFT * lap.host_seconds), 0.0
        if lap.ended is not None:
            self._complete(lap.ended)

    def _complete(self, step: Book) -> None:
        """Without both passes' marks, nobody knows which of them `other` holds."""
        if EPOCH_START in step:
            step[DATA] += step[EPOCH_START]
        get = step.get
        seconds = (
            get(DATA, 0.0) + get(FORWARD, 0.0) + get(BACKWARD, 0.0) + get(OPTIMIZER, 0.0) + get(OTHER, 0.0)
        )
        if WHOLE in step:
            return
        if not self.splits:
            step.clear()
        elif FORWARD not in step or BACKWARD not in step:
            step.pop(FORWARD, None)
            step.pop(OTHER, None)
        step[WHOLE] = self.step_seconds = seconds
