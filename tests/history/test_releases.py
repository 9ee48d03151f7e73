"""Runs that earlier releases stored open whole, and go on. `stored/recipe.py` says what they hold."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import gradlens_otel as gl
from tests.history.stored import recipe
from tests.support.stored import stored

RELEASES = sorted(Path(__file__).with_name("stored").glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return Path("run")


def assert_figures(run, last):
    steps, numbers = run.steps(), list(range(1, last + 1))
    gradients = np.array([recipe.gradient_at(step) for step in numbers])
    assert steps["step"].tolist() == numbers
    assert steps["loss"].tolist() == [recipe.loss_at(step) for step in numbers]
    assert steps["grad_norm"] == pytest.approx(math.hypot(4, 2) * gradients, rel=1e-6)
    assert (set(steps["learning_rate"]), set(steps["samples"])) == ({recipe.RATE}, {32})
    assert steps["metric.accuracy"].tolist() == [step / 2000 for step in numbers]
    evaluations = [math.nan if step % 100 else 1 + 600 / step for step in numbers]
    np.testing.assert_array_equal(steps["metric.eval_loss"], evaluations)
    assert steps["tag.epoch"].tolist() == [(step - 1) // 100 for step in numbers]
    at, layers, norms = run.layers()
    assert (layers, len(at) > 300) == (("0", "1"), True)
    assert norms == pytest.approx(np.outer(gradients[at - 1], [4, 2]), rel=1e-6)


def test_it_opens_whole(folder, tmp_path):
    run = gl.open_run(folder)
    assert_figures(run, 1000)
    every = run.steps(redone=True)
    assert every["step"][every["redone"]].tolist() == list(range(701, 801))
    assert [(one["state"], one["continues"], one["host"], one["error_type"]) for one in run.attempts] == [
        ("failed", None, "node-1", "ConnectionError"),
        ("finished", 1, "node-2", None),
    ]
    assert [(one.step, one.healthy, one.file) for one in run.checkpoints()] == [
        (step, step < recipe.EXPLOSION[0], "present") for step in recipe.CHECKPOINTS
    ]
    [incident] = run.incidents()
    assert (incident.kind, incident.step) == ("exploding_gradients", recipe.EXPLOSION[0])
    assert (incident.checkpoint_path, run.verdict.level) == ("step-850.pt", "recovered")
    at, _, norms = run.recording(incident)
    assert at.tolist() == list(range(701, incident.detected_step + 51))
    assert norms[:, 1] == pytest.approx([2 * recipe.gradient_at(step) for step in at], rel=1e-6)
    assert [(one.incident, one.outlook) for one in run.explain()] == [(incident, "recovered")]
    assert [one["parameters"] for one in run.modules()] == [0, 16, 4]
    run.report(tmp_path / "report.html")
    assert all(name in (tmp_path / "report.html").read_text() for name in ("metric.accuracy", "speech"))


def test_a_checkpoint_that_has_changed_since_is_no_longer_named(folder):
    shutil.copyfile("step-904.pt", "step-850.pt")
    assert gl.open_run(folder).incidents()[0].checkpoint_path == "step-700.pt"


def test_a_new_process_resumes_it(folder):
    before = gl.open_run(folder).incidents()
    with stored(model := recipe.model(), ".", run="run") as monitor:
        recipe.train(model, monitor, range(1001, 1201))
    run = gl.open_run(folder)
    assert [one["continues"] for one in run.attempts] == [None, 1, 2]
    assert_figures(run, 1200)
    assert ([one for one in run.incidents() if one.severity != "info"], len(run.checkpoints())) == (before, 3)


def test_its_baselines_and_checkpoints_judge_the_resumed_run(folder):
    with stored(recipe.model(), ".", run="run") as monitor:
        for step in range(851, 860):
            monitor.log(recipe.loss_at(1), step=step)
    incident = monitor.incidents()[-1]
    assert (incident.kind, incident.number, incident.checkpoint_path) == ("bad_resume", 2, "step-850.pt")
