"""What has not been tried, or is on its way to an incident, is not called healthy."""

import numpy as np
import pytest

import gradlens_otel as gl
from benchmarks.detection.healthy import KINDS, generate
from gradlens_otel.detectors.detection import Detection
from tests.detectors.runs import assign, during, healthy, judged, only, scale, serious
from tests.support.classifier import Classifier
from tests.support.stored import stored
from tests.support.training import watch


def doubted_steps(samples):
    detection = Detection()
    return [sample.step for sample in samples if [detection.observe(sample), detection.unknown_reason][1]]


def test_a_leap_of_the_rate_in_the_last_step_leaves_no_green_and_no_checkpoint(tmp_path):
    job = Classifier()
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 200)
        job.set_rate(20)
        job.train(monitor, 1)
        job.save(monitor, tmp_path / "final.pt")
    run = gl.open_run(monitor.directory)
    assert job.accuracy() < 0.7
    assert (run.verdict.level, [one.healthy for one in run.checkpoints()]) == ("unknown", [False])
    assert "from 0.002 to 20 at step 201" in run.verdict.detail


def test_a_leap_that_does_no_harm_is_soon_trusted_and_a_warm_up_or_restart_is_none():
    run = healthy(400)
    scale(run[:50], "learning_rate", np.linspace(1e-6, 1, 50))
    scale(during(run, 100, 199), "learning_rate", 1e-3)
    scale(during(run, 300), "learning_rate", 10)
    assert doubted_steps(run) == [300, 301, 302, 303, 304]


@pytest.mark.parametrize("figure", ["loss", "gradient_norm"])
@pytest.mark.parametrize(("factor", "doubted"), [(1e4, True), (1.01, False)])
def test_one_gross_value_in_the_last_step_is_no_good_finish(figure, factor, doubted):
    run, detection = healthy(300), Detection()
    scale(run[-1:], figure, factor * {"loss": 1.5, "gradient_norm": 15}[figure])
    judged(run, detection)
    detection.checkpoint(300, "final.pt", 1.0)
    assert detection.unknown_reason is None
    detection.end()
    assert (detection.unknown_reason is not None, detection.checkpoints.last_healthy() is None) == (
        doubted,
        doubted,
    )


def test_a_gross_rise_is_unknown_before_it_is_an_incident():
    job, levels = Classifier(), []
    with watch(job.model) as monitor:
        job.train(monitor, 100)
        for _ in range(5):
            job.train(monitor, 1, factor=1e6)
            levels.append(monitor.explain().verdict.level)
    assert levels == ["healthy", "unknown", "unknown", "unknown", "critical"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_noisy_healthy_run_does_not_flicker(kind):
    assert [step for seed in range(4) for step in doubted_steps(generate(kind, 5000, seed))] == []


@pytest.mark.parametrize("rate", [0.0, 1e-12])
def test_a_rate_that_is_stuck_at_nothing_is_told_until_it_is_back(rate):
    run = healthy(1200)
    assign(during(run, 300, 899), learning_rate=rate, loss=2.4)
    incident = only(run, "not_learning", "warning")
    assert (incident.step, incident.detected_step, incident.resolved_step) == (300, 610, 900)


def test_a_schedule_that_ran_out_is_the_cause():
    job = Classifier()
    with watch(job.model) as monitor:
        job.train(monitor, 30)
        job.set_rate(0)
        job.train(monitor, 400)
    assert [(one.incident.step, one.cause) for one in monitor.explain()] == [(31, "tiny_updates")]


@pytest.mark.parametrize("idle", [(1, 500), (2700, 3000)], ids=["a first epoch of warm-up", "the end"])
def test_a_schedule_may_begin_or_end_at_zero(idle):
    run, detection = healthy(3000), Detection({"loss_plateau": False})
    assign(during(run, *idle), learning_rate=0.0)
    assert serious(run, detection) == []
    detection.end()
    assert detection.unknown_reason is None


def test_a_run_that_never_had_a_rate_is_no_good_finish():
    job = Classifier(rate=0)
    with watch(job.model) as monitor:
        job.train(monitor, 50)
    assert monitor.explain().verdict.detail == "The learning rate was never above 0."
