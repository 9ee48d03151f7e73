"""A run that ends badly says which rank went first and where to restart. A restart says when the trouble is over."""

import json
import math
import sqlite3
import time
from contextlib import closing, suppress

import pytest
import torch

import gradlens_otel as gl
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.records import Activity
from gradlens_otel_exporters.exporters import Exporters
from gradlens_otel_exporters.outputs import endpoint
from tests.detectors.runs import during, healthy, judged, scale
from tests.support.classifier import Classifier, serious
from tests.support.stored import MadeUp, stored
from tests.support.tools import wait_for
from tests.support.web import fetch

RESET = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:537] Read error [::1]:7581: Connection reset by peer."


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def change(file, **fields):
    with closing(sqlite3.connect(file)) as db, db:
        record = json.loads(db.execute("SELECT record FROM attempts").fetchone()[0])
        db.execute("UPDATE attempts SET record = ?", (json.dumps(record | fields),))


def verdict_after(folder, error, silent_for, ago=100):
    """Rank 0 raised `ago` seconds ago, when the others had been silent for a while."""
    failed = time.time() - ago
    for rank, seconds in enumerate([0, *silent_for]):
        made = MadeUp(folder, rank=rank, world_size=len(silent_for) + 1)
        made.add(50)
        made.close()
        end = {"state": "running"} if rank else {"state": "failed", "error_type": "E", "error_message": error}
        file = folder / f"rank-{rank}.sqlite"
        change(file, started=failed - 500, updated=failed - seconds, heartbeat=4, host=f"n{rank}", **end)
    return gl.open_run(folder).verdict


@pytest.mark.parametrize("ago", [0, 100], ids=["at once", "later"])
@pytest.mark.parametrize(
    ("silent_for", "words"),
    [
        ([2], "First to go was rank 1, on host n1:"),
        ([1, 9, 2], "First to go was rank 2, on host n2:"),
        ([1, 2, -3], "one of 2 that went silent together (rank 2, on host n2; rank 1, on host n1)"),
    ],
)
def test_a_rank_that_was_killed_is_named_and_not_the_one_that_it_cut_off(silent_for, words, ago, tmp_path):
    verdict = verdict_after(tmp_path, RESET, silent_for, ago)
    assert (verdict.headline, words in verdict.detail) == ("The run lost a rank after step 50", True)


@pytest.mark.parametrize("error", ["out of memory", "s3: Connection reset by peer"])
def test_ranks_that_the_launcher_killed_after_an_exception_are_not_blamed(error, tmp_path):
    assert verdict_after(tmp_path, error, [2]).detail == "It was raised on host n0, rank 0."


@pytest.mark.parametrize("public", [False, True])
def test_a_failed_run_names_the_checkpoint_to_restart_from(public, monkeypatch, receiver, tmp_path):
    seen, stop = [], Exporters._stop

    def look_and_stop(self):
        page = lambda: fetch(f"{self.url}/api/v1/page/summary")[1]  # noqa: E731
        seen.append(fetch(f"{self.url}/api/v1/status")[1])
        seen.append(wait_for(lambda: "KeyError" in (text := page()) and text))
        stop(self)

    monkeypatch.setattr(Exporters, "_stop", look_and_stop)
    monkeypatch.setattr(endpoint, "on_loopback", lambda listener: not public)
    job, settings = Classifier(), {"serve": True, "port": 0, "linger": 0, "webhook": receiver.url}
    with suppress(KeyError), stored(job.model, "runs", **settings) as monitor:
        for name in ("older.pt", "secret.pt"):
            job.train(monitor, 20)
            job.save(monitor, name)
        raise KeyError
    assert [("checkpoint of step 40" in text, "secret" in text) for text in seen] == [(True, not public)] * 2
    run = gl.open_run(monitor.directory)
    for text in (run.verdict.detail, receiver.posts[-1].body["text"]):
        assert "Restart from the checkpoint of step 40 (secret.pt)." in text
    (tmp_path / "secret.pt").unlink()
    change(monitor.directory / "rank-0.sqlite", state="running", updated=time.time() - 100)
    assert str(run.verdict).startswith("The run was lost")
    assert run.verdict.detail.endswith("Restart from the checkpoint of step 20 (older.pt).")


def test_an_empty_folder_is_called_missing(tmp_path):
    job = Classifier()
    (tmp_path / "empty").mkdir()
    with stored(job.model, "runs") as monitor:
        job.train(monitor, 20)
        monitor.checkpoint("empty")
        job.train(monitor, 3)
        job.train(monitor, 5, factor=math.nan)
    [incident] = serious(monitor.incidents())
    assert incident.message.endswith("That checkpoint is missing: this host has no file at its path.")


def test_the_end_of_an_incident_is_posted_once_a_restart_has_shown_it(receiver):
    job = Classifier()

    def attempt(path, steps):
        saved = torch.load(path)
        job.model.load_state_dict(saved["model"])
        job.step, job.optimizer = saved["step"], torch.optim.Adam(job.model.parameters(), 5e-4)
        before = len(receiver.posts)
        # The checkpoint has no optimizer's state, which is another matter.
        with stored(job.model, "runs", webhook=receiver.url, detectors={"bad_resume": False}) as monitor:
            monitor.on_incident(called.append)
            job.train(monitor, steps)
        posts = [(post.body["number"], post.body["status"]) for post in receiver.posts[before:]]
        return gl.open_run(monitor.directory).verdict.level, posts

    called = []
    with stored(job.model, "runs") as monitor:
        job.train(monitor, 200)
        job.save(monitor, "good.pt")
        job.train(monitor, 10)
        job.train(monitor, 50, job.crush)
    [incident] = serious(monitor.incidents())
    assert attempt("good.pt", 5) == ("unknown", [])
    assert attempt("good.pt", 40) == ("recovered", [(incident.number, "resolved")])
    assert attempt("good.pt", 40) == ("recovered", [])
    [told] = gl.open_run(monitor.directory).explain()
    assert (told.incident.resolved_step, told.outlook, serious(called)) == (260, "restarted", [])


def test_a_restart_from_harmed_weights_ends_nothing_until_the_loss_is_back():
    run, before, after = healthy(1000), Detection(), Detection()
    scale(during(run, 400, 450), "loss", 5)
    scale(during(run, 451, 700), "loss", 1.2)  # too little to be found again
    judged(run[:450], before)
    after.resume(before.state(), 451, known=True)
    judged(run[450:600], after)
    after.checkpoint(600, "600.pt", 1.0)
    assert (after.unknown_reason is None, after.checkpoints.last_healthy()) == (False, None)
    [ended] = [one.step for one in run[600:] for change in after.observe(one) if change.number == 1]
    assert (700 < ended < 730, after.unknown_reason) == (True, None)


def test_a_stall_ends_with_the_first_step_after_a_restart():
    run, before, after = healthy(100), Detection(), Detection()
    judged(run[:50], before)
    before.tick(1e6, Activity("train", False, 0.0))
    after.resume(before.state(), 51, known=True)
    assert [(one.kind, one.resolved_step) for one in after.observe(run[50])] == [("stall", 50)]
