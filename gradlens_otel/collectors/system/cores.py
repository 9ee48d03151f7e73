"""How much processor time a rank may have."""

import os
from contextlib import suppress
from pathlib import Path


def usable_cores(group: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores that it may run on. A container's quota may be less, and the host's ranks share both."""
    whole = os.cpu_count() or 1
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else whole
    shared: float = whole
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError, ZeroDivisionError):  # "max" and -1 stand for no quota
            quota, period = map(int, " ".join((group / file).read_text() for file in files).split())
            shared = min(shared, quota / period) if quota > 0 else shared
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(own, shared / max(1, int(ranks) if ranks.isdecimal() else 1))
