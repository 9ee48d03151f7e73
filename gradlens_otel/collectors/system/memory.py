"""Memory of the process and of torch's GPU allocator. It reads counters, and resets or initialises nothing."""

import functools
import os
import re
import time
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
# Shared memory that has no name any more, or torch's, ends with the processes that map it.
_OWN_MAPPING = re.compile(rb"(\w+)-(\w+) ...s .*(?:\(deleted\)$|\[anon_shmem:|/torch_\d+_\d+(?:_\d+)?$)")
# The growth, or the time, after which mappings are listed again.
_SHARED_STEP, _SHARED_SECONDS = 8 << 20, 10.0


class Memory(NamedTuple):
    host: float  # resident, without the pages of mapped files, on a disk or in tmpfs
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
    """Only Linux tells the kinds of resident memory apart."""
    try:
        with open("/proc/self/status", "rb") as status:
            sizes = dict(re.findall(rb"^Rss(Anon|Shmem):\s*(\d+) kB", status.read(), re.MULTILINE))
    except FileNotFoundError:
        return None
    anonymous, shared = (1024 * int(sizes.get(kind, 0)) for kind in (b"Anon", b"Shmem"))
    return float(anonymous + _shared.own(shared))


class _Shared:
    """Batches from a loader's workers lie in shared memory, and so does a data set that is mapped from tmpfs.

    The resident size of each mapping would take a walk over all pages, so their sizes serve as a bound.
    """

    def __init__(self) -> None:
        self._mapped = self._resident = 0  # at the last look
        self._looked = float("-inf")

    def own(self, resident: int) -> int:
        now = time.monotonic()
        moved = not self._resident / 4 <= resident <= self._resident + _SHARED_STEP
        if moved or (resident and now > self._looked + _SHARED_SECONDS):
            with open("/proc/self/maps", "rb") as maps:
                lines = [line for line in maps.read().split(b"\n") if b"s " in line]
            spans = filter(None, map(_OWN_MAPPING.match, lines))
            self._mapped = sum(int(span[2], 16) - int(span[1], 16) for span in spans)
            self._resident, self._looked = resident, now
        return min(resident, self._mapped)


_shared = _Shared()
