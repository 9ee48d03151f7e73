"""Adds up where the time has gone."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from gradlens_otel.catalog.parts import EPOCH_START, GC, INNER_PARTS, STEP_PARTS
from gradlens_otel.collectors.requests import LoopState
from gradlens_otel.collectors.system.cores import usable_cores
from gradlens_otel.guard import Guard
from gradlens_otel.loop.phases import PAUSED
from gradlens_otel.loop.stopwatch import STARTUP
from gradlens_otel.records import Loader, Recompiles, Sample, Series, TimeFacts
from gradlens_otel.worker.consumer import Consumer

_KEPT_STEPS = 4096  # a fair sample of the steps, for their median


class TimeUse(Consumer):
    def __init__(
        self, apart: Callable[[float], dict[str, float]], loop: Callable[[], LoopState], guard: Guard
    ) -> None:
        self._apart, self._loop, self._guard = apart, loop, guard
        self._parts: defaultdict[str, float] = defaultdict(float)
        self._steps, self._seconds = 0, 0.0
        self._kept: list[float] = []
        self._random = random.Random(0)
        self._recompiles = Recompiles()
        self._padding = self._positions = 0.0
        self._cores: float | None = None

    def add(self, samples: Sequence[Sample]) -> None:
        totals = self._parts
        for sample in samples:
            if sample.recompiles is not None:
                self._note_recompiles(sample.recompiles, sample.step)
            if sample.positions and sample.tokens is not None:
                self._padding += sample.positions - sample.tokens
                self._positions += sample.positions
            if (seconds := sample.step_seconds) is None:
                continue
            for part, spent in sample.parts.items():
                totals[part] += spent
            self._steps, self._seconds = self._steps + 1, self._seconds + seconds
            if self._steps <= _KEPT_STEPS:
                self._kept.append(seconds)
            elif (place := int(self._random.random() * self._steps)) < _KEPT_STEPS:
                self._kept[place] = seconds

    def series(self, now: float) -> dict[Metric, Series]:
        return {catalog.STEP_PART_TIME: {(part,): total for part, total in self.seconds(now).items()}}

    def seconds(self, now: float) -> dict[str, float]:
        found = {part: self._parts[part] for part in (*STEP_PARTS, *INNER_PARTS) if part in self._parts}
        if found:
            found.setdefault(GC, 0.0)  # it is measured also where there is none
        for phase, total in self._apart(now).items():
            if phase not in (STARTUP, PAUSED):
                found[f"{phase} phase" if phase in (*STEP_PARTS, *INNER_PARTS) else phase] = total
        return found

    def facts(self) -> TimeFacts:
        loop = self._loop()
        if self._cores is None:
            self._cores = usable_cores()
        return TimeFacts(
            self._steps,
            self._seconds,
            self._parts[EPOCH_START],
            self._padding,
            self._positions,
            *self._recompiles,
            *(loop.loader or Loader(-1)),
            bool(loop.devices),
            self._cores,
            loop.rolls_out,
        )

    def median_step(self) -> float | None:
        return median(self._kept) if self._kept else None

    def _note_recompiles(self, recompiles: Recompiles, step: int) -> None:
        self._recompiles = recompiles.after(self._recompiles)
        if recompiles.gave_up:
            self._guard.status.say_once("recompiles", f"by step {step:,}, {self._recompiles}")
