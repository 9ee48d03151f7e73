"""slowdown: steps have become slower, and stayed so."""

import math
from collections import deque
from dataclasses import dataclass

from gradlens_otel.detectors.baseline import Baselines
from gradlens_otel.detectors.finding import Finding, times
from gradlens_otel.records import Sample

_BLOCKS = 25


@dataclass
class Slowdown:
    """Healthy runs have lone 2x and 10x steps, so this holds a block's fast steps against usual medians."""

    factor: float = 1.25
    steps: int = 16  # in a block; it takes two slow blocks
    lost_seconds: float = 5.0  # a busy host slows a few thousand tiny steps at no cost worth a look
    settle: int = 2000  # steps after which the slower pace is the usual one

    def __post_init__(self) -> None:
        self._finding: Finding | None = None
        self._block: list[float] = []
        self._medians: deque[float] = deque(maxlen=_BLOCKS)
        self._start = self._onset = self._slow = 0
        self._lost = 0.0

    def observe(self, sample: Sample, past: Baselines) -> Finding | None:
        seconds = sample.step_seconds
        if seconds is not None and 0 < seconds < math.inf:
            if not self._block:
                self._start = sample.step
            self._block.append(seconds)
            if len(self._block) >= self.steps:
                self._judge(sorted(self._block), sample.step)
                self._block.clear()
        return self._finding

    def _judge(self, block: list[float], step: int) -> None:
        median, medians = block[len(block) // 2], sorted(self._medians)
        usual = medians[len(medians) // 2] if len(medians) >= 3 else math.inf
        if self._finding is None:
            slow = block[len(block) // 4] > self.factor * usual
        else:
            slow = median > (1 + self.factor) / 2 * usual
        settled = self._finding is not None and self._slow * self.steps >= self.settle
        if settled:
            self._medians.clear()
        if settled or not slow:
            self._medians.append(median)
            self._finding, self._slow, self._lost = None, 0, 0.0
            return
        if not self._slow:
            self._onset = self._start
        self._slow += 1
        self._lost += (median - usual) * len(block)
        if self._finding is None and self._slow >= 2 and self._lost >= self.lost_seconds:
            message = (
                f"Steps take {times(median, usual)} as long since step {self._onset:,}: "
                f"{median:.3g} s in place of {usual:.3g} s."
            )
            self._finding = Finding("warning", self._onset, message)
        if self._finding is not None:
            self._finding.worsen(median, step)
