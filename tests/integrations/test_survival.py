"""A few of the survival benchmark's cases."""

import pytest

from benchmarks.survival.cases import Case
from benchmarks.survival.running import run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return run(Case("plain"), None, tmp_path_factory.mktemp("clean"))


@pytest.mark.parametrize(
    ("launcher", "fault", "survives"),
    [
        ("gradlens", "torn", True),
        ("gradlens", "nan", True),
        ("torchrun", "kill", True),
        ("torchrun", "nan", False),
    ],
)
def test_a_run_that_survives_its_fault_ends_with_the_uninterrupted_runs_weights(
    clean, tmp_path, launcher, fault, survives
):
    outcome = run(Case("plain", fault, step=60), launcher, tmp_path)
    found = (outcome.struck, outcome.status, outcome.starts, outcome.finished, outcome.equals(clean))
    assert found == (True, 0, 1 + survives, survives, survives), (tmp_path / "output.log").read_text()
