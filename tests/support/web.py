"""Reading an endpoint, and receiving webhooks, on loopback."""

import contextlib
import ctypes
import itertools
import json
import os
import random
import socket
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _ports():
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(20000 + worker, 32000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    random.SystemRandom().shuffle(ports)
    return itertools.cycle(ports)


_PORTS = _ports()


def free_port():
    """A port that stays free: the system hands out higher ones, and other test workers have their own."""
    for port in _PORTS:
        with socket.socket() as sock, contextlib.suppress(OSError):
            sock.bind(("127.0.0.1", port))
            return port


def fetch(url, headers=None, method="GET"):
    """The status and the body, whatever the status."""
    try:
        response = _DIRECT.open(urllib.request.Request(url, headers=headers or {}, method=method), timeout=20)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


@contextlib.contextmanager
def as_another_user():
    """This thread's new sockets are another user's. Only root can do that, so others pretend the reverse."""
    if os.geteuid():
        with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
            yield
        return
    ctypes.CDLL(None).setfsuid(65534)
    try:
        yield
    finally:
        ctypes.CDLL(None).setfsuid(0)


def answers(url):
    with contextlib.suppress(OSError):
        return fetch(url)[0] == 200


class Scrape:
    """A parsed /metrics body. A metric is a name or a catalogue entry; labels not given match anything."""

    def __init__(self, text):
        self.text = text
        self.samples = [one for family in text_string_to_metric_families(text) for one in family.samples]

    def find(self, metric, /, **labels):
        return [s for s in self.samples if s.name == str(metric) and labels.items() <= s.labels.items()]

    def value(self, metric, /, **labels):
        """The value of the one series that matches, or None if it is absent."""
        found = self.find(metric, **labels)
        assert len(found) <= 1, f"several series match: {found}"
        return found[0].value if found else None

    def by(self, label, metric, /, **labels):
        return {sample.labels.get(label, ""): sample.value for sample in self.find(metric, **labels)}


def scrape(url, headers=None):
    """Scrape the monitor whose `url` this is."""
    status, text = fetch(url.removesuffix("/metrics") + "/metrics", headers)
    assert status == 200, text
    return Scrape(text)


class Post(NamedTuple):
    time: float  # monotonic
    path: str
    headers: dict
    body: dict


class Receiver:
    """Keeps the JSON that is posted to `url`. It answers with `statuses` in turn, and then with 200."""

    def __init__(self):
        self.posts = []
        self.statuses = []
        self.body = b""  # of every answer
        self.tunnels = []  # what it was asked for as a proxy, and refused
        self.answering = threading.Event()  # clear it for an address that hangs
        self.answering.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                receiver.posts.append(Post(time.monotonic(), self.path, dict(self.headers), body))
                receiver.answering.wait()
                self.send_response(receiver.statuses.pop(0) if receiver.statuses else 200)
                self.send_header("Location", receiver.url)
                self.send_header("Content-Length", str(len(receiver.body)))
                self.end_headers()
                self.wfile.write(receiver.body)

            def do_CONNECT(self):
                receiver.tunnels.append(self.path)
                self.send_error(502)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()
