"""A run across restarts: baselines, bad_resume, and work that was done twice."""

import copy
import shutil
import time

import pytest
from torch import nn

import gradlens_otel as gl
from gradlens_otel import catalog
from tests.support.stored import Job, stored
from tests.support.training import mlp
from tests.support.web import scrape


@pytest.fixture(scope="module")
def first_attempt(tmp_path_factory):
    job, directory = Job(), tmp_path_factory.mktemp("runs")
    with stored(job.model, directory) as monitor:
        job.train(monitor, 400)
        saved = copy.deepcopy(job.model.state_dict())
        monitor.checkpoint("400.pt")
        job.train(monitor, 60)
    return directory, saved


@pytest.fixture
def restart(first_attempt, tmp_path):
    """Gives a new job, with the checkpoint loaded or not, and its monitor."""
    shutil.copytree(first_attempt[0] / "a", tmp_path / "a")

    def start(loaded=True, **settings):
        job = Job(seed=1)
        if loaded:
            job.model.load_state_dict(first_attempt[1])
        return job, stored(job.model, tmp_path, **settings)

    return start


def serious(monitor):
    return [incident for incident in monitor.incidents() if incident.severity != "info"]


def test_a_good_resume_is_silent_and_counts_the_steps_done_twice(restart):
    job, monitor = restart(serve=True, port=0, linger=0)
    with monitor:
        job.train(monitor, 100, first=401)
        assert serious(monitor) == []
        seen = scrape(monitor.url)
    assert (seen.value(catalog.REDONE_STEPS), seen.value(catalog.CHECKPOINT_STEP)) == (60, 400)
    run = gl.open_run(monitor.directory)
    assert run.steps()["step"].tolist() == list(range(1, 501))
    assert run.steps()["loss"][400:].tolist() == job.losses
    every = run.steps(redone=True)
    assert every["step"][every["redone"]].tolist() == list(range(401, 461))
    lasting = run.frame()["step_seconds"].sum()
    wall = run.attempts[1]["updated"] - run.attempts[0]["started"]
    assert run.attempts[1]["goodput"] == pytest.approx(lasting / wall, rel=0.05)
    assert 0 < seen.value(catalog.GOODPUT) < 1


def test_the_baselines_are_armed_from_the_first_step(restart):
    job, monitor = restart()
    with monitor:
        job.train(monitor, 6, first=401)
        job.set_rate(0)
        job.train(monitor, 6, before_update=lambda loss: loss * 1e4)
    [incident] = serious(monitor)
    assert (incident.kind, incident.step, incident.checkpoint_path) == ("exploding_gradients", 407, "400.pt")


@pytest.mark.parametrize(
    ("loaded", "rate", "cause"),
    [(False, 0.02, "weights_not_restored"), (True, 1e-4, "schedule_not_restored")],
)
def test_a_bad_resume_pages_once_and_names_the_checkpoint(restart, loaded, rate, cause):
    job, monitor = restart(loaded)
    with monitor:
        job.set_rate(rate)
        job.train(monitor, 8, first=401)
        monitor.checkpoint("408.pt")
    [incident] = serious(monitor)
    assert (incident.kind, incident.severity, incident.step) == ("bad_resume", "critical", 401)
    assert incident.checkpoint_step == 400
    run = gl.open_run(monitor.directory)
    assert [one.cause for one in run.explain()] == [cause]
    assert [one.healthy for one in run.checkpoints()] == [True, False]


@pytest.mark.parametrize("first", [None, 0, 1])
def test_a_fresh_start_under_an_old_name_is_a_new_attempt(restart, first):
    job, monitor = restart(loaded=False)
    with monitor:
        job.train(monitor, 50, first=first)
    assert serious(monitor) == []
    assert gl.open_run(monitor.directory).steps()["loss"].tolist() == job.losses
    assert len(gl.open_run(monitor.directory, attempt=1).steps()["step"]) == 460


@pytest.mark.parametrize(("loaded", "kinds"), [(True, []), (False, ["bad_resume"])])
def test_a_launchers_restart_says_that_the_run_resumes(restart, monkeypatch, loaded, kinds):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    job, monitor = restart(loaded)
    with monitor:
        job.train(monitor, 20)
    assert [incident.kind for incident in serious(monitor)] == kinds
    run = gl.open_run(monitor.directory)
    assert (run.attempts[1]["redone_steps"], len(run.steps()["step"])) == (60, 480)


def test_another_model_does_not_continue_the_run(restart, tmp_path):
    with stored(nn.Linear(2, 2), tmp_path) as monitor:
        for step in range(401, 420):
            monitor.log(100.0, step=step)
    assert serious(monitor) == []
    assert gl.open_run(monitor.directory).attempts[1]["continues"] is None


def test_incidents_keep_their_numbers_and_an_empty_attempt_changes_nothing(tmp_path):
    for first in (1, None, 11):
        with stored(mlp(), tmp_path) as monitor:
            for step in range(first, first + 10) if first else ():
                monitor.log(float("nan") if step % 10 == 9 else 1.0, step=step)
    run = gl.open_run(monitor.directory)
    assert [(one.number, one.step, one.resolved_step) for one in run.incidents()] == [
        (1, 9, 10),
        (2, 19, None),
    ]
    assert run.explain()[0].outlook == "restarted"


def test_the_wait_for_a_checkpoint_is_exported(tmp_path, monkeypatch):
    hours, monotonic = [], time.monotonic  # the clock must still run, as threads wait by it
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 3600 * sum(hours))
    with stored(mlp(), tmp_path, serve=True, port=0, linger=0) as monitor:
        monitor.log(1.0)
        assert scrape(monitor.url).value(catalog.CHECKPOINT_AGE) is None
        hours.append(6)
        monitor.checkpoint(tmp_path / "last.pt")
        hours.append(4)
        seen = scrape(monitor.url)
    assert [seen.value(one) // 3600 for one in (catalog.CHECKPOINT_INTERVAL, catalog.CHECKPOINT_AGE)] == [
        6,
        4,
    ]
