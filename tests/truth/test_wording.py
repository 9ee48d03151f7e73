"""Nothing reads our own messages, so rewording one changes no diagnosis and leaks no path."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

import gradlens_otel as gl
from gradlens_otel.checkpoints import advice
from gradlens_otel.detectors.finding import Finding
from gradlens_otel.history.store.reader import Reader
from gradlens_otel_exporters.outputs import endpoint
from tests.support.classifier import Classifier, serious
from tests.support.stored import stored
from tests.support.tools import wait_for
from tests.support.web import fetch

MISLEADING = "Trouble in phase train, but its learning rate is fine."


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reworded(monkeypatch):
    def way_back(checkpoints, last, step, paths):
        return "".join(f" Load {one.path if paths else 'that'}" for one in checkpoints)

    monkeypatch.setattr(Finding, "facts", property(lambda self: {"summary": MISLEADING, **self.clues}))
    monkeypatch.setattr(advice, "way_back", way_back)


def hang_in_the_loader(monitor):
    while not serious(monitor.incidents()):
        time.sleep(0.02)
    yield


def stall(job):
    with stored(job.model, "runs", stall_after=0.3) as monitor:
        job.train(monitor, 3)
        job.save(monitor, "secret.pt")
        list(monitor.track(hang_in_the_loader(monitor)))
    return monitor


def resume(job, rate=2e-3):
    with stored(job.model, "runs") as monitor:
        job.train(monitor, 300)
        job.save(monitor, "secret.pt")
    job.set_rate(rate)
    if rate == 2e-3:
        job.model.load_state_dict(Classifier(1).model.state_dict())
    with stored(job.model, "runs") as monitor:
        job.train(monitor, 8)
    return monitor


def pile_up(job):
    job.set_rate(1e-5)
    with stored(job.model, "runs") as monitor:
        job.train(monitor, 100)
        job.save(monitor, "secret.pt")
        job.clear = lambda: None
        job.train(monitor, 60)
    with closing(sqlite3.connect(monitor.directory / "rank-0.sqlite")) as db, db:
        db.execute("DELETE FROM recordings")  # which leaves the detector's own word
    return monitor


FAULTS = {
    "data_loader": stall,
    "weights_not_restored": resume,
    "schedule_not_restored": lambda job: resume(job, rate=1e-6),
    "gradients_not_cleared": pile_up,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_rewording_changes_no_diagnosis(cause, reworded):
    monitor = FAULTS[cause](Classifier())
    for told, *_ in (monitor.explain(), gl.open_run(monitor.directory).explain()):
        assert (told.cause, told.incident.message.startswith("Trouble")) == (cause, True)


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("public", [True, False])
def test_rewording_leaks_no_path(public, store, reworded, monkeypatch):
    monkeypatch.setattr(endpoint, "on_loopback", lambda listener: not public)
    job = Classifier()
    with stored(job.model, "runs", store=store, stall_after=0.3, serve=True, port=0, linger=0) as monitor:
        job.train(monitor, 3)
        job.save(monitor, "secret.pt")
        for route in ("metrics", "api/v1/incidents", "api/v1/page/summary"):
            body = wait_for(
                lambda url=f"{monitor.url}/{route}": "Trouble" in (text := fetch(url)[1]) and text
            )
            assert ("secret" in body, ".py" in body, "Load that" in body or not public) == (
                not public,
                not public,
                True,
            )


@pytest.mark.parametrize("cause", FAULTS)
def test_a_store_of_the_first_release_is_read_by_its_messages(cause):
    file = FAULTS[cause](Classifier()).directory / "rank-0.sqlite"
    twins = [one.facts["redacted"] for one in Reader(file).incidents()]
    with closing(sqlite3.connect(file)) as db, db:
        for (facts,) in db.execute("SELECT facts FROM incidents").fetchall():
            new = ("summary", "redacted", "symptom", "phase", "location")
            old = {name: fact for name, fact in json.loads(facts).items() if name not in new}
            db.execute("UPDATE incidents SET facts = ? WHERE facts = ?", (json.dumps(old), facts))
    assert gl.open_run(file).explain()[0].cause == cause
    assert [one.facts["redacted"] for one in Reader(file).incidents()] == twins
    assert "Last healthy checkpoint: step" in "".join(twins)
