"""How a run's end reaches the pages that are open on it, without a browser."""

import json
import os
import pty
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from gradlens_otel_exporters.outputs import endpoint
from gradlens_otel_exporters.page import visitors
from tests.support.stored import Job, stored
from tests.support.tools import wait_for
from tests.support.web import fetch


@pytest.fixture(autouse=True)
def endless_farewell(monkeypatch):
    """So a run that waits for no reason hangs, and one that is let go has not merely given up."""
    monkeypatch.setattr(visitors, "FAREWELL_SECONDS", 600)


def asked(monitor_url, view):
    return fetch(f"{monitor_url}/api/v1/page/{view}?page=one")


@pytest.mark.parametrize("public", [False, True])
def test_the_end_waits_until_an_open_page_has_all_of_the_run(tmp_path, monkeypatch, public):
    monkeypatch.setattr(endpoint, "on_loopback", lambda listener: not public)

    def page(url):
        while not json.loads(asked(url, "contact")[1])["news"]:
            pass
        return asked(url, "whole")[1]

    job = Job()
    with ThreadPoolExecutor() as pool:
        with suppress(OSError), stored(job.model, tmp_path, serve=True, port=0) as monitor:
            job.train(monitor, 20)
            assert asked(monitor.url, "whole")[0] == 409
            taken = pool.submit(page, monitor.url)
            wait_for(monitor._session.exporters.has_page)
            raise OSError("cannot read /data/secret.bin")
        summary = json.loads(taken.result())["summary"]
    assert summary["verdict"]["headline"] == "The run failed with OSError after step 20"
    assert ("secret" in taken.result()) is not public


def test_a_run_with_no_page_or_a_closed_one_waits_for_none(tmp_path):
    job = Job()
    with stored(job.model, tmp_path, serve=True, port=0) as monitor:
        job.train(monitor, 2)
        has_page = monitor._session.exporters.has_page
        assert (fetch(f"{monitor.url}/api/v1/page/contact")[0], has_page()) == (200, False)
        with socket.create_connection(("127.0.0.1", urlsplit(monitor.url).port)) as page:
            page.sendall(b"GET /api/v1/page/contact?page=one HTTP/1.1\r\nHost: localhost\r\n\r\n")
            wait_for(has_page)


@pytest.mark.slow
def test_in_a_terminal_the_demo_keeps_its_page_up_until_enter(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gradlens_otel", "demo", "--steps", "40"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"GRADLENS_PORT": "0"}, **streams) as demo:
        try:
            os.close(theirs)
            said = b""
            while b"press Enter" not in said:
                said += os.read(ours, 4096)
            [url] = set(re.findall(r"http://127.0.0.1:\d+", said.decode(errors="replace")))
            [run] = json.loads(fetch(f"{url}/api/v1/page/runs")[1])
            assert run["headline"] == "NaN or infinity since step 36, in blocks.0.attention"
            os.write(ours, b"\n")
            assert demo.wait(30) == 0
        finally:
            demo.kill()
            os.close(ours)
