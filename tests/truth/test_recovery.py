"""Getting used to trouble is not recovery."""

import copy
import math

import numpy as np
import pytest
import torch

import gradlens_otel as gl
from gradlens_otel.detectors.baselines.freeze import SETTLE
from gradlens_otel.detectors.detection import Detection
from tests.detectors.runs import assign, during, healthy, judged, only, scale
from tests.support.classifier import Classifier, serious
from tests.support.stored import stored


def test_an_explosion_that_goes_on_stays_open_and_spoils_every_later_checkpoint(tmp_path):
    job = Classifier()
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 200)
        job.save(monitor, tmp_path / "good.pt")
        job.train(monitor, 20)
        assert job.accuracy() > 0.7
        job.train(monitor, SETTLE + 300, job.crush)
        job.save(monitor, tmp_path / "ruined.pt")
    assert job.accuracy() < 0.55
    run = gl.open_run(monitor.directory)
    assert [(one.kind, one.resolved_step) for one in serious(run.incidents())] == [
        ("exploding_gradients", None)
    ]
    assert [one.healthy for one in run.checkpoints()] == [True, False]

    with stored(job.model, tmp_path) as monitor:  # from the ruined checkpoint
        job.train(monitor, 100, job.crush)
        assert monitor.explain().verdict.level == "critical"
        monitor.rebaseline()
        job.train(monitor, 30, job.crush)
        assert monitor.explain().verdict.level == "recovered"


@pytest.mark.parametrize(("gradient", "loss"), [(30, 1.2), (30, 3), (1, 3)])
def test_a_new_level_is_refused_while_the_loss_is_worse(gradient, loss):
    run = healthy(4000)
    scale(during(run, 1000), "gradient_norm", gradient)
    scale(during(run, 1000), "loss", loss)
    kind = "exploding_gradients" if gradient > 1 else "loss_divergence"
    assert only(run, kind, "critical").resolved_step is None


def test_a_new_level_is_refused_where_no_loss_vouches_for_it():
    run = healthy(3000)
    assign(run, loss=None)
    scale(during(run, 400), "gradient_norm", 30)
    assert only(run, "exploding_gradients", "critical").resolved_step is None


@pytest.mark.parametrize("seed", range(4))
def test_a_norm_that_drifted_under_a_flat_loss_does_not_page_for_ever(seed):
    run = healthy(8000, seed=seed)
    for sample, noise in zip(run, np.random.default_rng(seed).lognormal(0, 0.05, len(run)), strict=True):
        sample.loss = max(sample.loss, 2.5) * noise
    scale(during(run, 1001), "gradient_norm", np.geomspace(1, 1e4, 7000).clip(max=60))
    assert only(run, "exploding_gradients", "critical", loss_plateau=False).resolved_step is not None


def test_gradients_that_calm_down_end_the_page_only_once_the_loss_is_back():
    run = healthy(2000)
    scale(during(run, 1000, 1020), "gradient_norm", 100)
    scale(during(run, 1000, 1500), "loss", 1.2)
    assert 1500 < only(run, "exploding_gradients", "critical").resolved_step < 1530


def test_a_resume_without_the_weights_stays_open_while_the_loss_is_high(tmp_path):
    job = Classifier()
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 300)
    fresh = Classifier(rate=1e-7)
    fresh.step = 300
    with stored(fresh.model, tmp_path) as monitor:
        fresh.train(monitor, 400)
    assert ("bad_resume", None) in [(one.kind, one.resolved_step) for one in monitor.incidents()]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("start", "pace", "noise"), [(1.4, 25, 0.15), (300, 8, 0.05)], ids=["still falling", "fallen far"]
)
@pytest.mark.parametrize("worse", [1, 1.5])
def test_the_loss_must_come_back_to_where_it_was_just_before(worse, start, pace, noise, seed):
    run, rng = healthy(700, seed=seed), np.random.default_rng(seed)
    for sample in run:
        sample.loss = (0.25 + start * math.exp(-min(sample.step, 120) / pace)) * rng.lognormal(0, noise)
    scale(during(run, 120, 140), "gradient_norm", 1e3)
    scale(during(run, 120), "loss", worse)
    assert (only(run, "exploding_gradients", "critical").resolved_step is None) == (worse > 1)


def test_a_blow_up_that_began_with_nan_also_lasts_until_the_loss_is_back():
    run = healthy(1500)
    assign(during(run, 500, 504), gradient_norm=np.nan, time=0.0)
    scale(during(run, 505, 520), "gradient_norm", 100)
    scale(during(run, 505, 1000), "loss", 1.2)
    assert 1000 < only(run, "nonfinite", "critical").resolved_step < 1030


def test_a_bad_resume_is_not_over_when_most_of_the_loss_is_made_up():
    run, before, after = healthy(1000), Detection(), Detection()
    judged(run[:500], before)
    after.resume(before.state(), 501, known=True)
    assign(during(run, 501, 600), loss=6.0)
    assign(during(run, 601, 800), loss=2.7)
    [incident] = judged(run[500:], after)
    assert (incident.kind, incident.resolved_step) == ("bad_resume", 803)


def test_a_nan_is_not_over_until_the_resumed_run_has_passed_its_step(tmp_path, caplog):
    job = Classifier()
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 100)
        job.save(monitor, tmp_path / "good.pt")
        adam = copy.deepcopy(job.optimizer.state_dict())
        job.train(monitor, 80)
        job.train(monitor, 5, factor=math.nan)
    job.model.load_state_dict(torch.load(tmp_path / "good.pt")["model"])
    job.optimizer.load_state_dict(adam)
    job.step = 100
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 80)
        assert monitor.explain().verdict.level == "unknown"
        job.train(monitor, 5)
        assert monitor.explain().verdict.level == "recovered"
    assert "gradlens-otel: nonfinite is over since the restart." in caplog.messages
