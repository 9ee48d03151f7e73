"""Holds steps back until the device's times of them are known, which only the training thread can ask for."""

import math
import time
from collections import deque

from gradlens_otel.collectors.step import Step
from gradlens_otel.loop.stopwatch import WHOLE
from gradlens_otel.torch_access.copier import settle
from gradlens_otel.worker.analysis import Item

LEAST_PATIENCE, MOST_PATIENCE = 1.0, 60.0  # seconds
_MOST_HELD = 1024


class Untimed:
    """A step goes on without its times if it is not finite, or if no other has come for two steps' time."""

    def __init__(self) -> None:
        self._held: deque[Item] = deque()
        self._came = self._gap = 0.0
        self._logged = math.inf

    def __len__(self) -> int:
        return len(self._held)

    def passed(self, items: list[Item], give_up: bool) -> list[Item]:
        now, held, waits = time.monotonic(), self._held, bool(self._held)
        for step, gradient in items:
            if type(step) is Step and step.wall_time is not None:
                self._came, self._gap, self._logged = now, max(0.0, step.time - self._logged), step.time
                waits = waits or _is_untimed(step)
                if waits:
                    give_up |= step.loss is not None and not math.isfinite(settle(step.loss))
                    give_up |= gradient is not None and not gradient.is_finite()
        if not waits:
            return items
        held += items
        give_up |= now - self._came > min(MOST_PATIENCE, LEAST_PATIENCE + 2 * self._gap)
        ready = []
        while held and (give_up or not _is_untimed(held[0][0]) or len(held) > _MOST_HELD):
            ready.append(held.popleft())
        return ready


def _is_untimed(step: object) -> bool:
    return type(step) is Step and step.times is not None and WHOLE not in step.times
