"""memory_growth: host or device memory keeps growing."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Detector, Finding, Reasons
from gradlens_otel.records import Sample

_POINTS = 6
_SCALES = 8  # each four times as long as the last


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
            if self._count % 4 ** (level + 1):
                break
            point = min(list(scale)[-4:])
        return True


@dataclass
class MemoryGrowth(Detector):
    """A cache fills and stops, and a first checkpoint is one jump. A leak grows in every stretch."""

    growth: float = 0.1  # share, over six stretches
    least_bytes: float = 128 * 2**20
    steps: int = 20  # in the shortest stretch

    def __post_init__(self) -> None:
        self._finding: Finding | None = None
        self._floors = {"Host": _Floors(self.steps), "Device": _Floors(self.steps)}
        self._leaking = ""

    def observe(self, sample: Sample, past: Baselines) -> Finding | None:
        if sample.host_memory_bytes is not None:
            self._read("Host", sample.host_memory_bytes, sample.step)
        if sample.device_memory_bytes is not None:
            self._read("Device", sample.device_memory_bytes, sample.step)
        return self._finding

    def _read(self, memory: str, value: float, step: int) -> None:
        floors = self._floors[memory]
        if not floors.add(value, step):
            return
        if self._finding is not None:
            if memory == self._leaking:
                self._finding.worsen(value, step)
                if not any(self._grows(scale, value, 0.1) for scale in floors.scales):
                    self._finding = None
        elif scale := next((scale for scale in floors.scales if self._grows(scale, value, 1)), None):
            before, onset = scale[0]
            message = (
                f"{memory} memory grew steadily from {before / 2**20:,.0f} MiB at step {onset:,} "
                f"to {value / 2**20:,.0f} MiB at step {step:,}."
            )
            self._finding, self._leaking = Finding("warning", onset, message, None, value, step), memory

    def _grows(self, scale: deque[tuple[float, int]], now: float, strictness: float) -> bool:
        if len(scale) < _POINTS:
            return False
        floors = [floor for floor, _ in scale]
        total = floors[-1] - floors[0]
        least = strictness * total / (_POINTS - 1) / 3
        return (
            total >= strictness * max(self.growth * floors[0], self.least_bytes)
            and now > floors[-1]
            and all(after - before >= least for before, after in pairwise(floors))
        )

    causes: ClassVar = {
        "memory_leak": Cause(
            "A memory leak: something is kept from every step.",
            "Look for tensors kept in a list or summed without detach(), and for caches with no bound.",
        ),
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        yield "memory_leak", ""
