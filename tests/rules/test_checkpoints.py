"""The alert on an overdue checkpoint."""

import pytest

from tests.rules.expectations import count, firing, silent
from tests.rules.inputs import process, series


def saving(interval, **labels):
    labels = {"run": "a", "rank": "0", "instance": "one"} | labels
    return [
        series("gradlens_checkpoint_age_seconds", "0+60x120", **labels),
        series("gradlens_checkpoint_interval_seconds", f"{interval}x120", **labels),
    ]


def overdue(minute, age):
    text = f"Run a has saved no checkpoint for {age}, far longer than before."
    return firing(minute, "GradlensCheckpointOverdue", text, run="a", severity="warning")


@pytest.mark.parametrize(("interval", "minute", "age"), [(60, 31, "31m 0s"), (1200, 51, "51m 0s")])
def test_a_checkpoint_is_overdue_by_the_runs_own_pace(check, interval, minute, age):
    check(process(0, 120) + saving(interval), [*silent(minute - 1), overdue(minute, age), count(minute, 1)])


def test_a_finished_run_needs_no_checkpoint(check):
    check(process(0, 10, "finished") + saving(60), silent(60))


def test_one_rank_that_saves_is_enough(check):
    fresh = series("gradlens_checkpoint_age_seconds", "5x120", run="a", rank="1")
    check([*process(0, 120), *saving(60), fresh], silent(60))
