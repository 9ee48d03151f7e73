"""Real gloo ranks. They start once for each size, and run all of scenarios.py."""

import functools
import json

import pytest

from tests.distributed.scenarios import SCENARIOS
from tests.support.ranks import end, start_ranks

MARKS = {2: [], 4: [pytest.mark.slow]}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def run(count):
        logs = tmp_path_factory.mktemp("ranks")
        processes = start_ranks(count, ["-m", "tests.distributed.scenarios"], logs)
        try:
            statuses = [process.wait(280) for process in processes]
        finally:
            end(processes)
        return statuses, [json.loads((logs / f"{rank}.json").read_text()) for rank in range(count)]

    return run


@pytest.mark.parametrize(
    ("count", "name"),
    [pytest.param(count, name, marks=MARKS[count]) for count in SCENARIOS for name in SCENARIOS[count]],
)
def test_scenario(results, count, name):
    for rank, outcomes in enumerate(results(count)[1]):
        assert outcomes.get(name, "it never ran") is None, f"rank {rank}: {outcomes.get(name)}"


@pytest.mark.parametrize("count", [pytest.param(count, marks=MARKS[count]) for count in SCENARIOS])
def test_all_ranks_exit_cleanly(results, count):
    assert results(count)[0] == [0] * count
