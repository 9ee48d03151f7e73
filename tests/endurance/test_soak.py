"""The soak, and that its verdict can fail."""

import sys
from dataclasses import replace

import pytest

from benchmarks.soak.supervisor import Result
from benchmarks.soak.verdict import GROWTH, faults
from tests.support.tools import ROOT, output_of, tool


def soak(*options):
    for program in ("alertmanager", "victoria-metrics"):
        tool(program, program)
    tool("prometheus-2", "prometheus")
    print(printed := output_of(sys.executable, "-m", "benchmarks.soak", *options, cwd=ROOT))
    return printed


@pytest.mark.timeout(600)
def test_a_short_soak():
    assert "lone, rank 0: 30,000 steps" in soak("--steps", 30_000, "--rounds", 2)


@pytest.mark.slow
@pytest.mark.timeout(3 * 3600)
def test_a_million_steps():
    assert "lone, rank 0: 1,000,0" in soak()


USAGE = dict.fromkeys(GROWTH, 100)
COUNTS = dict.fromkeys(("steps", "stored_step", "step_before_finale", "counted_steps", "scrapes"), 30_000)
SOUND = Result(
    "a", 0, usage=[USAGE] * 3, last_usage=USAGE, store_bytes=1, same_weights=True, exit_code=0, **COUNTS
)
BROKEN = [
    *({"usage": [USAGE, USAGE | {name: 101 + most}, USAGE]} for name, most in GROWTH.items()),
    {"last_usage": USAGE | {"MiB": 200}},
    {"store_bytes": 10**7},
    {"stored_step": 29_999},
    {"counted_steps": 29_999},
    {"failed_scrapes": 5000},
    {"stalls": 1},
    {"same_weights": False},
    {"close_seconds": 6},
    {"exit_code": None},
]


@pytest.mark.parametrize("change", BROKEN)
def test_each_limit_is_held_against_the_result(change):
    assert faults(SOUND) == []
    assert len(faults(replace(SOUND, **change))) == 1
