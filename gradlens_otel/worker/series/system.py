"""The figures that are read from outside the steps: memory, GPUs, and the wait for other ranks."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from gradlens_otel import catalog
from gradlens_otel.catalog import DEVICE_BYTES, HOST_BYTES, WORKER_BYTES, Metric
from gradlens_otel.collectors.requests import LoopState
from gradlens_otel.collectors.system.children import Children
from gradlens_otel.collectors.system.memory import Memory, read_memory
from gradlens_otel.collectors.system.nvml import Gpus
from gradlens_otel.guard import Health
from gradlens_otel.records import Sample, Series
from gradlens_otel.torch_access.hooks.internals import has_peers
from gradlens_otel.torch_access.waits import Waits, collectives_entered
from gradlens_otel.worker.consumer import Consumer


class System(Consumer):
    def __init__(self, waits: Waits, loop: Callable[[], LoopState], health: Health) -> None:
        self._waits, self._loop, self._gpus = waits, loop, Gpus(health)
        self._guard = health.guard("pipeline", background=True)
        self._memory_guard = health.guard("memory", background=True)
        self._memory: Memory | None = None
        self._memory_read = float("-inf")
        self._readings: deque[tuple[float, dict[str, float]]] = deque(maxlen=4096)
        self._children = Children()
        self._collectives: int | None = None

    def stamp(self, samples: Sequence[Sample]) -> None:
        """Give each reading of memory to the first step after it, which on a device may be judged much later."""
        for sample in samples:
            while self._readings and self._readings[0][0] <= (sample.time or 0):
                sample.figures |= self._readings.popleft()[1]

    def tick(self, now: float) -> None:
        loop = self._loop()
        self._guard(self._gpus.poll, loop.devices, now)
        if now - self._memory_read >= 0.1:
            self._memory, self._memory_read = self._memory_guard(read_memory, loop.devices), now
            if self._memory is not None:  # timed after the read, during which steps may have passed
                read = {HOST_BYTES: self._memory.host, DEVICE_BYTES: self._memory.device}
                read[WORKER_BYTES] = self._memory_guard(self._children.poll, now)
                figures = {figure.column: value for figure, value in read.items() if value is not None}
                self._readings.append((time.monotonic(), figures))
        if has_peers():
            self._guard(self._waits.look, loop.thread, now)
            self._collectives = self._guard(collectives_entered)

    def series(self, now: float) -> dict[Metric, Series]:
        series = self._gpus.series(now) | ({} if self._memory is None else self._memory.series)
        values = {catalog.RANK_WAIT: self._waits.seconds, catalog.RANK_COLLECTIVES: self._collectives}
        return series | {metric: {(): value} for metric, value in values.items() if value is not None}
