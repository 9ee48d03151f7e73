"""memory_growth: the memory of the host, a device or the worker processes keeps growing."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from gradlens_otel.catalog import DEVICE_BYTES, HOST_BYTES, WORKER_BYTES
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Clues, Detector, Finding, Reasons
from gradlens_otel.records import Sample

_POINTS = 6
_SCALES, _SCALE_FACTOR = 8, 4  # each is that many times as long as the last
_WORKERS = "Workers"
_WORKERS_FACTOR = 4  # times `least_bytes`: they are many, and each fills its own buffers as it starts
_UNEVEN = 3  # a stretch may grow that many times less than the mean
_STILL_GROWING = 0.1  # of the growth that opens an incident
_KEPT_PACE, _OVER_GIVEN_BACK = 0.7, 1.5


class _Floors:
    """The least memory in use over stretches of several lengths, so that slow leaks show as well as fast."""

    def __init__(self, steps: int) -> None:
        self.scales: list[deque[tuple[float, int]]] = [deque(maxlen=_POINTS) for _ in range(_SCALES)]
        self._steps = steps
        self._floor = math.inf
        self._start: int | None = None
        self._count = -1  # the first stretch is warm-up

    def add(self, value: float, step: int) -> bool:
        """True when this reading ends a stretch, and so begins the next."""
        if self._start is None or step < self._start:
            self._start = step
        if step - self._start < self._steps:
            self._floor = min(self._floor, value)
            return False
        point, self._floor, self._start = (self._floor, self._start), value, step
        self._count += 1
        for level, scale in enumerate(self.scales if self._count else ()):
            scale.append(point)
            if self._count % _SCALE_FACTOR ** (level + 1):
                break
            point = min(list(scale)[-_SCALE_FACTOR:])
        return True


@dataclass
class MemoryGrowth(Detector):
    """A cache fills and stops, and a first checkpoint is one jump. A leak grows in every stretch."""

    growth: float = 0.1  # share, over six stretches
    least_bytes: float = 128 * 2**20
    steps: int = 20  # in the shortest stretch
    waits_for = ("figures",)

    def __post_init__(self) -> None:
        self._floors = {memory: _Floors(self.steps) for memory in ("Host", "Device", _WORKERS)}
        self._leaking = ""
        self._host = 0.0
        self._workers_peak = self._given_back = 0.0

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if (host := sample.figures.get(HOST_BYTES.column)) is not None:
            self._host = host
            self._read("Host", host, sample.step)
        if (device := sample.figures.get(DEVICE_BYTES.column)) is not None:
            self._read("Device", device, sample.step)
        if (gained := sample.figures.get(WORKER_BYTES.column)) is not None:
            if gained < self._workers_peak / 2:  # they have started anew, as a loader's do with each epoch
                self._given_back, self._workers_peak = max(self._given_back, self._workers_peak), gained
            self._workers_peak = max(self._workers_peak, gained)
            self._read(_WORKERS, gained, sample.step)
        return self._finding

    def _read(self, memory: str, value: float, step: int) -> None:
        floors = self._floors[memory]
        if not floors.add(value, step):
            return
        beside = self._host if memory == _WORKERS else 0.0
        if self._finding is not None:
            if memory == self._leaking:
                self._finding.worsen(value, step)
                if not any(self._grows(scale, value, beside, _STILL_GROWING) for scale in floors.scales):
                    self._finding = None
            return
        for scale in floors.scales:
            if self._grows(scale, value, beside, 1) and (memory != _WORKERS or self._is_leak(scale, value)):
                self._finding, self._leaking = _finding(memory, *scale[0], value, step), memory
                return

    def _is_leak(self, scale: deque[tuple[float, int]], gained: float) -> bool:
        """Workers grow as they start, ever more slowly, and what earlier ones gave back is known to do no harm."""
        first, last = scale[2][0] - scale[0][0], scale[-1][0] - scale[-3][0]
        least = max(_WORKERS_FACTOR * self.least_bytes, _OVER_GIVEN_BACK * self._given_back)
        return last >= _KEPT_PACE * first and gained >= least

    def _grows(self, scale: deque[tuple[float, int]], now: float, beside: float, strictness: float) -> bool:
        """The growth is a share of the memory at the start, and of what is in use `beside` it."""
        if len(scale) < _POINTS:
            return False
        floors = [floor for floor, _ in scale]
        total = floors[-1] - floors[0]
        least = strictness * total / (_POINTS - 1) / _UNEVEN
        enough = total >= strictness * max(self.growth * (floors[0] + beside), self.least_bytes)
        steady = all(after - before >= least for before, after in pairwise(floors))
        return enough and steady and now > floors[-1]

    causes: ClassVar = {
        "memory_leak": Cause(
            "A memory leak: something is kept from every step.",
            "Look for tensors kept in a list or summed without detach(), and for caches with no bound.",
        ),
        "worker_leak": Cause(
            "A memory leak in processes that the script started, such as a data loader's workers.",
            "Look for samples that the data set or its transforms keep, and for caches with no bound there.",
        ),
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        yield "worker_leak" if evidence.facts.get("symptom") == "workers" else "memory_leak", ""


def _finding(memory: str, before: float, onset: int, now: float, step: int) -> Finding:
    if memory == _WORKERS:
        by = f"by {(now - before) / 2**20:,.0f} MiB from step {onset:,} to step {step:,}"
        message = f"The memory of the worker processes grew steadily, {by}."
        return Finding("warning", onset, message, None, now, step, clues=Clues(symptom="workers"))
    start, end = f"{before / 2**20:,.0f} MiB at step {onset:,}", f"{now / 2**20:,.0f} MiB at step {step:,}"
    message = f"{memory} memory grew steadily from {start} to {end}."
    return Finding("warning", onset, message, None, now, step)
