"""Each example, run as its first line says."""

import re
import sys

import pytest

from tests.support.ranks import run_program, torchrun
from tests.support.tools import ROOT

EXAMPLES = ROOT / "examples"
RUN = [sys.executable, "-m", "gradlens_otel", "run", "--"]


def check(result, ranks, count, steps, samples):
    assert result.returncode == 0, result.stderr
    assert len(ranks) == count, result.stderr
    for metrics in ranks:
        assert metrics.value("gradlens_run_state", state="finished") == 1
        assert metrics.value("gradlens_step") == steps
        assert metrics.value("gradlens_samples_total") == samples
        assert metrics.value("gradlens_gradient_norm") == pytest.approx(
            ranks[0].value("gradlens_gradient_norm")
        )
        assert metrics.value("gradlens_loss") > 0
        assert set(metrics.by("component", "gradlens_errors_total").values()) == {0}
    assert len({metrics.find("gradlens_run_info")[0].labels["run"] for metrics in ranks}) == 1


@pytest.mark.parametrize(
    ("launcher", "name", "steps", "samples"),
    [
        ([], "plain", 60, 1920),
        ([], "with_lightning", 20, 640),
        ([], "with_transformers", 20, 160),
        ([], "with_accelerate", 20, 640),
        (RUN, "unchanged", 20, 608),  # the first batch is drawn before there is a monitor
    ],
)
def test_one_process(launcher, name, steps, samples, tmp_path):
    check(*run_program([*launcher, sys.executable, EXAMPLES / f"{name}.py"], tmp_path), 1, steps, samples)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "tensor"])
def test_many_ranks(kind, tmp_path):
    check(*run_program([*torchrun(2), EXAMPLES / "many_ranks.py", kind], tmp_path), 2, 20, 640)


def test_all_ranks_stop_at_the_same_step(tmp_path):
    result, ranks = run_program([*torchrun(2), EXAMPLES / "stop_all_ranks.py"], tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(r"rank (\d) stops at step (\d+)", result.stdout)) == [("0", "30"), ("1", "30")]
    assert [metrics.value("gradlens_incident_own_loss", kind="nonfinite") for metrics in ranks] == [0, 1]


@pytest.mark.slow
def test_ray(tmp_path):
    command = [sys.executable, EXAMPLES / "with_ray.py"]
    result, ranks = run_program(command, tmp_path, RAY_USAGE_STATS_ENABLED="0")
    check(result, ranks, 2, 20, 608)
    assert ranks[1].value("gradlens_phase_seconds_total", run="regression", rank="1", phase="checkpoint") > 0
