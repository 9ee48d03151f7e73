"""The attempts that led to this process, which alone can tell Prometheus why they ended."""

from collections.abc import Sequence
from itertools import pairwise

from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.records import Series


def attempt_series(attempts: Sequence[Attempt]) -> Series:
    """The last of `attempts` is this process's. An older run of the same name that finished is left out."""
    series: dict[tuple[str, ...], float] = {}
    for one, later in reversed(list(pairwise(attempts))):
        if one.state == "finished" and not (one.restart_cause or later.continues):
            break
        by_parent = one.restart_cause if one.restart_cause != "crash" else None  # its signal tells nothing
        steps = "" if one.last_step is None else f"{one.first_step} to {one.last_step}"
        resumed = one.restart_step if later.first_step is None else later.first_step - 1
        series[str(one.number), by_parent or one.error_type or one.state, steps, str(resumed or "")] = (
            one.updated
        )
    return series
