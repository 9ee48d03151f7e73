"""One verdict, in explain, the page, the report, the metrics and the webhook."""

import json
import math
import re
import socket
import sqlite3
from contextlib import suppress
from functools import wraps

import pytest
import torch
from click.testing import CliRunner
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from torch import nn

import gradlens_otel as gl
from gradlens_otel.cli import main
from gradlens_otel.detectors.detection import Detection
from gradlens_otel_exporters.exporters import Exporters
from gradlens_otel_exporters.outputs import endpoint
from tests.support.classifier import Classifier, serious
from tests.support.stored import MadeUp, stored
from tests.support.tools import wait_for
from tests.support.training import serve, watch
from tests.support.web import fetch, scrape


class BrokenShard(OSError):
    pass


def fail(job, monitor):
    raise BrokenShard("cannot read /data/shard-3.bin\n" + "x" * 10_000)


def ruin_in_the_last_update(job, monitor):
    job.set_rate(math.nan)
    job.train(monitor, 1)


ENDINGS = {
    "well": (lambda job, monitor: None, "healthy", "No trouble was found"),
    "exception": (fail, "critical", "The run failed with BrokenShard after step 80"),
    "last update": (ruin_in_the_last_update, "critical", "NaN or infinity since step 81"),
    "open": (
        lambda job, monitor: job.train(monitor, 20, job.crush),
        "critical",
        "Exploding gradients since step 81",
    ),
    "too soon": (lambda job, monitor: job.train(monitor, 2, job.crush), "unknown", "Not known to be healthy"),
}


def report_of(folder, tmp_path):
    gl.open_run(folder).report(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'id="given">(.*?)</script>', text, re.S)[1])["held"]["summary"]


@pytest.fixture
def last_seen(monkeypatch):
    """What the endpoint says as the run ends."""
    seen, stop = {}, Exporters._stop

    def look_and_stop(self):
        if self.url:
            seen["metrics"] = scrape(self.url)
            seen.update({name: fetch(f"{self.url}/api/v1/{name}")[1] for name in ("status", "page/summary")})
        stop(self)

    monkeypatch.setattr(Exporters, "_stop", look_and_stop)
    return seen


@pytest.mark.parametrize("name", ENDINGS)
def test_every_surface_gives_the_same_verdict(name, tmp_path, receiver, last_seen):
    (ending, level, headline), job = ENDINGS[name], Classifier()
    settings = {"serve": True, "port": 0, "linger": 0, "webhook": receiver.url}
    with suppress(BrokenShard), stored(job.model, tmp_path, **settings) as monitor:
        job.train(monitor, 80)
        ending(job, monitor)
    verdict = gl.open_run(monitor.directory).verdict
    assert (verdict.level, verdict.headline[: len(headline)]) == (level, headline)
    assert monitor.explain().verdict == verdict
    printed = CliRunner().invoke(main, ["explain", str(monitor.directory)]).output
    assert printed.startswith(f"Verdict: {level}. {headline}")
    assert "still going on" not in printed
    shown = [report_of(monitor.directory, tmp_path)["verdict"], json.loads(last_seen["status"])["verdict"]]
    shown += [post.body["verdict"] for post in receiver.posts[-1:]]
    assert [(one["level"], one["headline"]) for one in shown] == [(level, verdict.headline)] * (
        2 + (level == "critical")
    )
    assert [one for one, on in last_seen["metrics"].by("verdict", "gradlens_run_verdict").items() if on] == [
        level
    ]


@pytest.mark.parametrize("public", [False, True])
def test_an_exception_is_shown_in_short_and_its_paths_only_to_those_who_may_see_them(
    public, tmp_path, receiver, last_seen, monkeypatch
):
    monkeypatch.setattr(endpoint, "on_loopback", lambda listener: not public)
    job, settings = Classifier(), {"serve": True, "port": 0, "linger": 0, "webhook": receiver.url}
    with suppress(BrokenShard), stored(job.model, tmp_path, **settings) as monitor:
        job.train(monitor, 3)
        assert monitor.directory
        raise BrokenShard("cannot read 'my data/shard-3.bin' or secret.yaml\n" + "x" * 10_000)
    [post] = receiver.posts
    assert (post.body["severity"], post.body["kind"], post.body["step"]) == ("critical", "run_ended", 3)
    for text in (post.body["text"], " ".join(str(gl.open_run(monitor.directory).explain()).split())):
        assert "BrokenShard: cannot read 'my data/shard-3.bin'" in text
        assert f"host {socket.gethostname()}, rank 0" in text
        assert len(text) < 700
    assert last_seen["metrics"].value("gradlens_run_failure_info", exception="BrokenShard") == 1
    for body in (last_seen["metrics"].text, last_seen["status"]):
        assert "cannot read" in body
        assert [word in body for word in ("my data", "shard-3", "secret")] == [not public] * 3
    assert not (public and "shard-3" in last_seen["page/summary"])


def test_an_attempt_that_fails_before_its_first_step_fails_the_run(tmp_path):
    job = Classifier()
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 30)
    with suppress(KeyError), stored(job.model, tmp_path) as monitor:
        raise KeyError("optimizer")
    run = gl.open_run(monitor.directory)
    assert (run.state, run.verdict.headline) == (
        "failed",
        "The run failed with KeyError before its first step",
    )
    assert len(run.steps()["step"]) == report_of(monitor.directory, tmp_path)["last_step"] == 30
    as_json = CliRunner().invoke(main, ["explain", str(monitor.directory), "--json"])
    assert (as_json.stdout, "KeyError" in as_json.stderr) == ("", True)


def test_the_rank_that_failed_first_is_named_and_an_unreadable_one_is_no_good_news(tmp_path):
    for rank in range(3):
        made = MadeUp(tmp_path / "job", rank=rank, world_size=3)
        made.add(50)
        made.close()

    def change(rank, **fields):
        with sqlite3.connect(tmp_path / "job" / f"rank-{rank}.sqlite") as db:
            record = json.loads(db.execute("SELECT record FROM attempts").fetchone()[0])
            db.execute("UPDATE attempts SET record = ?", (json.dumps(record | fields),))
        db.close()

    run = gl.open_run(tmp_path / "job")
    ended = run.attempts[0]["updated"]
    assert run.verdict.level == "healthy"
    (tmp_path / "job" / "rank-1.sqlite").write_bytes(b"not a database" * 100)
    assert (run.verdict.level, run.verdict.detail) == ("unknown", "The file of rank 1 cannot be read.")
    change(0, state="failed", error_type="DistBackendError", updated=ended + 9)
    change(2, state="failed", error_type="OutOfMemoryError", updated=ended + 2, host="node-7")
    assert run.verdict.failure.type == "OutOfMemoryError"
    assert "host node-7, rank 2" in run.verdict.detail


def test_running_statistics_that_became_nan_are_no_good_finish():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    with watch(model) as monitor:
        monitor.log(model(torch.randn(8, 4)).square().mean())
        model(torch.full((8, 4), math.nan))  # a batch that the loop skips
    assert [(one.kind, one.layer) for one in serious(monitor.incidents())] == [("nonfinite", "1")]


def test_there_is_no_green_without_evidence(monkeypatch):
    def level():
        monitor.get_stats()
        return json.loads(fetch(monitor.url + "/api/v1/status")[1])["verdict"]["level"]

    job = Classifier()
    with serve(job.model) as monitor:
        assert monitor.explain().verdict.level == "unknown"
        monitor.log(None)
        assert monitor.explain().verdict.level == "unknown"
        job.train(monitor, 5)
        assert level() == "healthy"
        with monkeypatch.context() as broken:
            broken.setattr(Detection, "observe_quietly", wraps(Detection.observe_quietly)(lambda *_: 1 / 0))
            job.train(monitor, 8)
            assert monitor.explain().verdict.detail == "The monitor's part detectors is failing."
        wait_for(lambda: job.train(monitor, 1) or monitor.explain().verdict.level == "healthy")


def test_no_two_instruments_share_a_name():
    reader, job = InMemoryMetricReader(), Classifier()
    with watch(job.model, meter_provider=MeterProvider([reader])) as monitor:
        job.train(monitor, 3)
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    names = [metric.name for metric in scope.metrics]
    assert len(set(names)) == len(names)
    assert sum("phase" in name for name in names) == 2
