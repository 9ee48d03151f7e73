"""The attempts that led to this process, which alone can tell Prometheus why they ended."""

from collections.abc import Sequence
from itertools import pairwise

from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.records import Series


def attempt_series(attempts: Sequence[Attempt]) -> Series:
    """The last of `attempts` is this process's. An older run of the same name is left out."""
    series: dict[tuple[str, ...], float] = {}
    needed = attempts[-1].continues
    for one, later in reversed(list(pairwise(attempts))):
        if not one.restart_cause and (needed is None or one.number < needed):
            break
        needed = one.continues if one.number == needed else needed
        by_parent = one.restart_cause if one.restart_cause != "crash" else None  # its signal tells nothing
        steps = "" if one.last_step is None else f"{one.first_step} to {one.last_step}"
        resumed = later.first_step - 1 if later.counts_on and later.first_step else one.restart_step
        ending = by_parent or one.error_type or one.state
        series[str(one.number), ending, steps, str(resumed or "")] = one.updated
    return series
