"""Memory of the process and of torch's GPU allocator. It reads counters, and resets or initialises nothing."""

import functools
import os
import re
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
