"""The limits that a soak must keep."""

from benchmarks.soak.trainer import STORE_MEGABYTES
from gradlens_otel.worker.series.history import MOST_STEPS

# The most that each may grow after the first round. `objects` are blocks of Python's allocator.
GROWTH = {"MiB": 8, "objects": 10_000, "threads": 0, "descriptors": 0, "keys": 0, "series": 10}
OBJECTS_PER_STEP = 20
CLOSE_SECONDS = 5


def growth(result, name):
    warm, *later = (usage[name] for usage in result.usage)
    return max(later) - warm


def faults(result):
    """A sentence for each limit that this process broke."""
    # Until get_history() is full, it grows by design.
    filling = min(result.step_before_finale, MOST_STEPS) - result.step_before_finale // len(result.usage)
    limits = GROWTH | {"objects": GROWTH["objects"] + OBJECTS_PER_STEP * max(0, filling)}
    found = [
        f"{name} grew by {growth(result, name):g}, and at most {most} is allowed"
        for name, most in limits.items()
        if growth(result, name) > most
    ]
    checks = {
        "the weights differ from the unwatched run's": result.same_weights,
        f"the store reached {result.store_bytes} bytes": 0 < result.store_bytes <= STORE_MEGABYTES * 1e6,
        f"the store ends at step {result.stored_step}": result.stored_step == result.step_before_finale,
        f"Prometheus counted {result.counted_steps:.0f} steps": result.counted_steps
        == result.step_before_finale,
        f"{result.failed_scrapes} of {result.scrapes} scrapes failed": result.failed_scrapes
        < result.scrapes / 10,
        "a stall was reported": not result.stalls,
        "memory grew after the worker was switched off": (
            result.last_usage["MiB"] - result.usage[-1]["MiB"] <= GROWTH["MiB"]
        ),
        f"close() took {result.close_seconds:.1f} s": result.close_seconds <= CLOSE_SECONDS,
        f"the process ended with {result.exit_code}": result.exit_code == 0,
    }
    found += [fault for fault, holds in checks.items() if not holds]
    return [f"{result.run}, rank {result.rank}: {fault}" for fault in found]
