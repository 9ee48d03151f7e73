"""The alerts that say which rank is at fault."""

import pytest

from tests.rules.expectations import count, died, firing, silent
from tests.rules.inputs import incident, process, series


def of(rank):
    return {"rank": str(rank), "instance": f"n{rank}"}


def ranks(*ends, first=0, world=None):
    """Each end is the last minute and the final state."""
    return [
        one for r, end in enumerate(ends) for one in process(first, *end, world=world or len(ends), **of(r))
    ]


def by_rank(name, values, **labels):
    return [series(name, one, run="a", **of(rank), **labels) for rank, one in enumerate(values)]


def waiting(*shares, evaluating=(0, 0, 0)):
    return [
        *by_rank("gradlens_rank_wait_seconds_total", [f"0+{60 * share}x30" for share in shares]),
        *by_rank("gradlens_phase_seconds_total", [f"0+{60 * one}x30" for one in evaluating], phase="eval"),
    ]


def missing(minute, number, more=""):
    text = f"Run a goes on with {number} of its ranks missing.{more}"
    return firing(minute, "GradlensRanksMissing", text, run="a", severity="warning")


def test_the_rank_that_waits_least_is_the_straggler(check):
    text = "Rank 2, on host n2, keeps the others in run a waiting 50% of the time."
    alert = firing(16, "GradlensStraggler", text, run="a", rank="2", severity="warning")
    check(ranks((30,), (30,), (30,)) + waiting(0.5, 0.75, 0.125), [*silent(9), alert, count(16, 1)])


@pytest.mark.parametrize(
    "inputs",
    [
        waiting(0.5, 0.5, 0.5),
        waiting(0.2, 0.2, 0.05),
        waiting(0, 0.5, 0.5, evaluating=(0.5, 0, 0)),
        waiting(0.5),
    ],
    ids=["slow network", "small difference", "rank 0 evaluates", "no peers"],
)
def test_no_straggler(check, inputs):
    check(ranks((30,), (30,), (30,)) + inputs, silent(20))


def test_a_hang_is_no_straggler(check):
    check(waiting(1, 1, 0) + by_rank("gradlens_steps_total", ["7x30"] * 3), silent(20))


def told(text):
    """The host is that of the rank that tells it."""
    rank = text[len(", on rank ")] if text.startswith(", on rank ") else 0
    return f"Run a on n{rank}, from step 7{text}"


def test_a_killed_rank_is_missing_and_then_dead(check):
    gone, vanished = " Rank 1, on host n1, is gone.", " Rank 1, on host n1, alone vanished."
    expectations = [
        *silent(13),
        missing(14, 1, gone),
        count(14, 1),
        died(16, 1600, vanished, last_seen=16, host=""),
    ]
    check(ranks((30,), (10,), (30,)), expectations)


def test_ranks_that_were_never_scraped_are_missing(check):
    check(ranks((30,), (30,), world=8), [*silent(2), missing(4, 6)])


@pytest.mark.parametrize(
    "inputs",
    [
        ranks((30,), world=8),
        ranks((30,), (10, "finished")),
        ranks((10,), (10,), (10,)) + process(12, 30, world=2) + process(12, 30, world=2, rank="1"),
    ],
    ids=["only rank 0 watches", "one finished early", "restarted smaller"],
)
def test_no_rank_is_missing(check, inputs):
    check(inputs, silent(5, 14, 20, 29))


@pytest.mark.parametrize(
    ("ends", "more"),
    [
        (("failed", "running", "failed"), " Rank 1, on host n1, alone vanished."),
        (("running", "running", "failed"), " Rank 2, on host n2, alone raised an exception."),
        (("running", "running", "running"), ""),
    ],
)
def test_a_death_names_the_rank_whose_end_differs(check, ends, more):
    check(ranks(*((10, end) for end in ends)), [died(17, more=more, host=""), count(17, 1)])


@pytest.mark.parametrize(
    ("entered", "text"),
    [
        ((9, 9, 8), ", on rank 2. It hurts. Rank 2 stopped first, on host n2, GPU 6, in phase data."),
        ((9, 9, 9), ". It hurts."),
    ],
)
def test_a_stall_names_the_rank_with_the_fewest_collectives(check, entered, text):
    inputs = ranks((30,), (30,), (30,)) + by_rank("gradlens_rank_collectives", [f"{n}x30" for n in entered])
    inputs += by_rank("gradlens_phase", ["1x30", "1x30", "0x30"], phase="train")
    inputs += by_rank("gradlens_phase", ["0x30", "0x30", "1x30"], phase="data")
    for rank in range(3):
        inputs += incident("stall", "critical", 2, 9, step=7, layer="", **of(rank))
        inputs.append(
            series("gradlens_gpu_memory_allocated_bytes", "1x30", run="a", device=str(4 + rank), **of(rank))
        )
    alert = firing(5, "GradlensRunStalled", told(text), run="a", kind="stall", severity="critical")
    check(inputs, [alert, count(5, 1)])


@pytest.mark.parametrize(
    ("own", "text"),
    [
        (
            (0, 1),
            ", on rank 1. It hurts. The loss was not finite on rank 1, on host n1, and not on all ranks.",
        ),
        ((1, 1), ". It hurts."),
    ],
)
def test_a_bad_loss_names_its_rank_unless_all_had_one(check, own, text):
    inputs = ranks((30,), (30,)) + by_rank(
        "gradlens_incident_own_loss", [f"{n}x9" for n in own], kind="nonfinite"
    )
    for rank in range(2):
        inputs += incident("nonfinite", "critical", 2, 9, step=7, layer="", **of(rank))
    labels = {"run": "a", "kind": "nonfinite", "severity": "critical"}
    check(inputs, [firing(5, "GradlensNonFinite", told(text), **labels), count(5, 1)])
