import contextlib
import http.client
import socket
import ssl
import threading
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from gradlens_otel import catalog
from gradlens_otel.config import SettingError
from gradlens_otel.records import Snapshot
from gradlens_otel_exporters.http import budget, cache, limits
from gradlens_otel_exporters.http.sockets import MAX_CONNECTIONS
from gradlens_otel_exporters.privacy import without_paths
from tests.exporters.staged import STALL
from tests.support.tools import output_of
from tests.support.web import fetch, scrape


def connect(run):
    return socket.create_connection(("127.0.0.1", urlsplit(run.url).port), timeout=10)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "key.pem"]
    name = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    output_of("openssl", "req", "-x509", *key, *name, "-out", "certificate.pem", cwd=folder)
    return {"tls_certificate": folder / "certificate.pem", "tls_key": folder / "key.pem"}


@pytest.mark.parametrize("route", ["/", "/metrics", "/api/v1/status", "/api/v1/incidents"])
def test_the_token_guards_every_route_but_the_health_check(start, route):
    url = start(token="sesame").url
    for wrong in ("", "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame", "sesame"):
        assert fetch(url + route, {"Authorization": wrong})[0] == 401
    assert fetch(url + route, {"Authorization": "bearer sesame"})[0] == 200
    assert fetch(f"{url}/healthz") == (200, "ok\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_token_can_come_from_a_file(start, tmp_path, encoding):
    (tmp_path / "token").write_text("sesame\r\n", encoding=encoding)
    url = start(token_file=tmp_path / "token").url
    assert [fetch(url, headers)[0] for headers in ({}, {"Authorization": "Bearer sesame"})] == [401, 200]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b" \n", "one line"), (b"a\nb", "one line"), (b"\x80", "not text")],
)
def test_an_unusable_token_file_is_refused(start, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    with pytest.raises(SettingError, match=cause):
        start(token_file=tmp_path / "token")


def test_tls_serves_with_the_certificate_and_refuses_plain_http(start, certificate, caplog):
    run = start(**certificate)
    assert run.url.startswith("https://127.0.0.1:")
    with pytest.raises((OSError, http.client.HTTPException)):
        fetch(run.url.replace("https", "http"))
    trust = ssl.create_default_context(cafile=certificate["tls_certificate"])
    with contextlib.closing(http.client.HTTPSConnection(urlsplit(run.url).netloc, context=trust)) as client:
        client.request("GET", "/metrics")
        assert b"gradlens_step{" in client.getresponse().read()
        run.close()  # with a connection still open
    assert not caplog.records


def test_an_unusable_certificate_is_refused(start, certificate, tmp_path):
    locked = tmp_path / "locked.pem"
    output_of(
        "openssl", "pkey", "-in", certificate["tls_key"], "-aes128", "-passout", "pass:abcd", "-out", locked
    )
    for change, cause in (
        ({"tls_key": None}, "matching pair"),
        ({"tls_key": locked}, "encrypted"),
        ({"tls_certificate": None}, "tls_certificate is needed"),
    ):
        with pytest.raises(SettingError, match=cause):
            start(**certificate | change)


@pytest.mark.parametrize(
    ("host", "token", "shown"), [("127.0.0.1", None, True), ("0.0.0.0", "a", True), ("0.0.0.0", None, False)]
)
def test_code_locations_are_served_only_on_loopback_or_with_the_token(start, host, token, shown):
    run = start(host=host, token=token)
    run.open(STALL)
    for route in ("/metrics", "/api/v1/incidents"):
        _, text = fetch(run.url + route, {"Authorization": "Bearer a"})
        assert "No progress, in phase data" in text
        assert ("train.py" in text) is shown


@pytest.mark.parametrize(
    "path", ["/home/ann/ckpt/9.pt", "~/runs/a", "../a/b", "C:\\runs\\a", "s3://bucket/a"]
)
def test_paths_are_withheld_and_the_rest_of_a_message_stays(path):
    message = f"3 steps/s in a/b.0. Saved: {path}."
    snapshot = Snapshot("running", {}, (replace(STALL, message=message),), redacted={message: message})
    assert without_paths(snapshot).incidents[0].message == "3 steps/s in a/b.0. Saved: (path withheld)."


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"POST /metrics HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999999\r\n\r\n", b"405"),
        (b"GET /metrics HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999999\r\n\r\n", b"413"),
        (b"GET /metrics HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n", b"413"),
        (b"GET /metrics HTTP/1.1\r\nHost: a\r\nCookie: " + b"a" * 20000 + b"\r\n\r\n", b"4"),
        (b"GET /" + b"a" * 20000, b"400"),
        (b"GET /metrics HTTP/1.1\r\nHost", b"408"),
    ],
    ids=["post", "body", "chunks", "long header", "endless line", "slow"],
)
def test_a_huge_or_slow_request_is_refused_and_hung_up_on(start, monkeypatch, caplog, sent, status):
    monkeypatch.setattr(limits, "REQUEST_SECONDS", 0.5)
    with connect(start()) as client:
        client.sendall(sent)
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 " + status)
    assert not caplog.records


def test_idle_connections_are_bounded_and_cannot_lock_a_scraper_out(start, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_SECONDS", 600)
    run = start()
    with contextlib.ExitStack() as held:
        idle = [held.enter_context(connect(run)) for _ in range(MAX_CONNECTIONS + 30)]
        assert scrape(run.url).value(catalog.STEP) == 7
        assert [client.recv(1) for client in idle[:30]] == [b""] * 30


def test_a_flood_of_requests_is_rendered_only_within_the_servers_share(monkeypatch):
    """Each rendering takes 50 ms of the processor, and a request comes every 0.1 s."""
    clock = SimpleNamespace(now=0.0, spent=1.0)
    for module in (budget, limits, cache):
        fake = SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.spent)
        monkeypatch.setattr(module, "time", fake)

    def render():
        clock.spent += 0.05
        return b""

    def age_after(seconds):
        clock.now += seconds
        return clock.now - bodies.get("metrics", render)[1]

    bodies = cache.BodyCache(limits.PacedSelector().is_overspent)
    assert 1 < max(age_after(0.1) for _ in range(6000)) <= 5
    assert clock.spent - 1 == pytest.approx(0.3 + 0.015 * 600, rel=0.05)
    assert [age_after(1) for _ in range(3)] == [0, 0, 0]
    assert age_after(0.1) > 0
    bodies.expire()
    assert age_after(0.1) == 0


def test_a_busy_client_gets_only_a_small_share_of_the_processor(start, monkeypatch):
    """Each turn of the server's loop takes 2 ms, and the clock moves only by those and by its rests."""
    turns, rests = [], []

    class Resting(threading.Event):
        def wait(self, seconds):
            rests.append(0 if self.is_set() else seconds)

    monkeypatch.setattr(limits, "threading", SimpleNamespace(Event=Resting))
    monkeypatch.setattr(
        limits, "time", SimpleNamespace(thread_time=lambda: turns.append(0.002) or sum(turns))
    )
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: sum(turns) + sum(rests)))
    run = start()
    assert {fetch(f"{run.url}/healthz")[0] for _ in range(150)} == {200}
    run.close()
    assert sum(turns) == pytest.approx(0.3 + 0.015 * (sum(turns) + sum(rests)), rel=0.05)
