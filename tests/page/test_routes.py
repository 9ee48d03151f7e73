"""The page's routes, without a browser."""

import base64
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from gradlens_otel.cli import main
from gradlens_otel.history.store.reader import Reader, locate
from gradlens_otel_exporters.outputs import endpoint
from gradlens_otel_exporters.page import live, routes
from gradlens_otel_exporters.page.views import VIEWS
from tests.page.sweep import train
from tests.support.stored import Job, stored
from tests.support.tools import wait_for
from tests.support.training import mlp
from tests.support.web import fetch


def watched(tmp_path, **settings):
    return stored(mlp(), tmp_path, serve=True, port=0, linger=0, **settings)


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("summary?run=../runs", 404),
        ("summary?run=ruined/../empty", 404),
        ("steps?run=ruined&first=x", 400),
        ("steps?run=ruined&first=nan&last=-inf&mark=none", 200),
        ("layers?run=ruined&figure=none", 200),
        ("incident?run=ruined&number=99", 404),
        ("incident?run=ruined", 400),
    ],
)
def test_bad_requests_are_refused(served, query, status):
    assert fetch(f"{served}api/v1/page/{query}")[0] == status


def test_every_view_needs_the_token(tmp_path):
    def basic(password):
        return {"Authorization": "Basic " + base64.b64encode(b"any:" + password).decode()}

    with watched(tmp_path, token="sesame") as monitor:
        urls = [f"{monitor.url}/api/v1/page/{view}" for view in (*VIEWS, "runs")]
        assert {fetch(url, headers)[0] for url in urls for headers in ({}, basic(b"sesam"), basic(b""))} == {
            401
        }
        assert fetch(urls[-1], basic(b"sesame"))[0] == 200


@pytest.mark.parametrize("public", [True, False])
def test_an_open_endpoint_shows_no_paths(tmp_path, monkeypatch, public):
    monkeypatch.setattr(endpoint, "on_loopback", lambda listener: not public)
    (saved := tmp_path / "secret.pt").write_bytes(b"weights")
    with watched(tmp_path) as monitor:
        assert monitor.directory
        monitor.mark(shard="/secret/shard")
        monitor.log(1.0)
        monitor.checkpoint(saved)
        monitor.log(float("nan"))
        page = f"{monitor.url}/api/v1/page/"
        wait_for(lambda: json.loads(fetch(page + "summary")[1])["attempt"]["last_step"] == 2)
        wait_for(lambda: Reader(locate(monitor.directory)).saved[0].stamp)
        bodies = [fetch(page + view)[1] for view in ("summary", "incident?number=1")]
    assert all("checkpoint: step 1" in body and ("secret" in body) is not public for body in bodies)


def test_a_read_that_hangs_does_not_silence_the_metrics(tmp_path, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(live, "Reader", lambda *place: entered.set() or released.wait())
    monkeypatch.setattr(routes, "READ_SECONDS", 0.5)
    with watched(tmp_path) as monitor, ThreadPoolExecutor() as pool:
        try:
            assert monitor.directory
            asked = pool.submit(fetch, monitor.url + "/api/v1/page/summary")
            assert entered.wait(10)
            assert fetch(monitor.url + "/metrics")[0] == 200
            assert asked.result()[0] == fetch(monitor.url + "/api/v1/page/steps")[0] == 503
        finally:
            released.set()


def test_the_live_page_is_rationed(tmp_path, monkeypatch):
    def costly(reader, query):
        while time.thread_time() < 0.3:
            pass

    monkeypatch.setitem(VIEWS, "steps", costly)
    monkeypatch.setattr(routes, "BURST_SECONDS", 0.01)
    with watched(tmp_path) as monitor:
        assert monitor.directory
        assert [fetch(monitor.url + "/api/v1/page/steps")[0] for _ in range(2)] == [200, 429]


def test_serve_refuses_what_it_cannot_do(served, runs, tmp_path):
    busy = served.rstrip("/").rpartition(":")[2]
    for arguments, cause in (
        ([tmp_path / "none"], "not a directory"),
        ([runs, "--port", busy], "Cannot listen"),
    ):
        result = CliRunner().invoke(main, ["serve", *map(str, arguments)])
        assert (result.exit_code, cause in result.output) == (2, True)


def test_a_resumed_run_tells_prometheus_how_its_earlier_attempts_ended(tmp_path):
    train(tmp_path, "a", 20)  # an older run
    train(tmp_path, "a", 60, fails=True)
    with stored(Job().model, tmp_path, serve=True, port=0, linger=0) as monitor:
        monitor.log(1.0, step=51)
        ended = wait_for(
            lambda: re.findall(r"\ngradlens_attempt_end\w+(\{.*\})", fetch(monitor.url + "/metrics")[1])
        )
    labels = [dict(re.findall(r'(number|ending|steps|checkpoint)="(.*?)"', one)) for one in ended]
    assert labels == [{"number": "2", "ending": "KeyError", "steps": "1 to 60", "checkpoint": "50"}]
