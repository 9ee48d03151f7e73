"""Memory of the process and of torch's GPU allocator. It reads counters, and resets or initialises nothing."""

import functools
import os
import re
from collections import deque
from typing import NamedTuple

import psutil
import torch

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from gradlens_otel.records import Series

_ALLOCATOR = {
    catalog.GPU_MEMORY_ALLOCATED: "allocated_bytes.all.current",
    catalog.GPU_MEMORY_RESERVED: "reserved_bytes.all.current",
    catalog.GPU_MEMORY_PEAK: "allocated_bytes.all.peak",
    catalog.GPU_ALLOCATOR_RETRIES: "num_alloc_retries",
    catalog.GPU_OUT_OF_MEMORY: "num_ooms",
}


class Memory(NamedTuple):
    host: float  # resident, without the pages of mapped files, which the kernel drops when it needs room
    device: float | None  # allocated, over all devices
    series: dict[Metric, Series]


class Readings:
    """Keeps each reading until the step after it is judged, which on a device may be much later."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[float, float, float | None]] = deque(maxlen=4096)

    def add(self, time: float, memory: Memory | None) -> None:
        if memory is not None:
            self._waiting.append((time, memory.host, memory.device))

    def take(self, time: float) -> tuple[float | None, float | None]:
        """The host's and the devices' memory at the last reading before `time`. Each is given once."""
        host = device = None
        while self._waiting and self._waiting[0][0] <= time:
            _, host, device = self._waiting.popleft()
        return host, device


_process = functools.cache(psutil.Process)


def read_memory(devices: frozenset[int]) -> Memory:
    """`devices` are the CUDA devices that hold the model, which proves that CUDA is initialised."""
    resident = float(_process(os.getpid()).memory_info().rss)
    series: dict[Metric, Series] = {catalog.HOST_MEMORY: {(): resident}}
    stats = {(str(device),): torch.cuda.memory_stats(device) for device in sorted(devices)}
    for metric, key in _ALLOCATOR.items():
        series[metric] = {device: figures[key] for device, figures in stats.items() if key in figures}
    allocated = series[catalog.GPU_MEMORY_ALLOCATED]
    return Memory(_own_bytes() or resident, sum(allocated.values()) if allocated else None, series)


def _own_bytes() -> float | None:
    """Shared memory counts, since batches from a loader's workers lie there. Only Linux tells these apart."""
    try:
        with open("/proc/self/status", "rb") as status:
            sizes = re.findall(rb"^Rss(?:Anon|Shmem):\s*(\d+) kB", status.read(), re.MULTILINE)
    except FileNotFoundError:
        return None
    return 1024.0 * sum(map(int, sizes))
