"""The page never stays green about a run that it has lost, nor shows one run for another."""

import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.page.looking import until
from tests.support.browser import serving
from tests.support.stored import Job, MadeUp, stored
from tests.support.tools import ROOT
from tests.support.training import python
from tests.support.web import answers, free_port

RUN = """
import os, sys
from tests.support.stored import Job, stored
job = Job()
with stored(job.model, {directory!r}, run={run!r}, serve=True, port={port}) as monitor:
    job.train(monitor, 30)
    print(monitor.directory and os.getpid(), flush=True)
    sys.stdin.readline()
    raise ValueError("bad row")
"""


@contextmanager
def training(directory, port, run="a"):
    with python(RUN.format(directory=str(directory), port=port, run=run), wait=False) as process:
        try:
            assert process.stdout.readline().strip()
            yield process
        finally:
            process.kill()


@pytest.fixture
def tab(browser):
    """Failed requests are the subject here, so only errors in the page's own code fail a test."""
    errors, context = [], browser.new_context()
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(str(error)))
    yield page
    context.close()
    assert errors == []


def says(page, words, tone=""):
    page.locator(f"#verdict{tone}", has_text=words).wait_for(timeout=40_000)


@pytest.mark.slow
def test_a_frozen_and_a_killed_run_are_not_green_live_or_stored_until_they_are_back(tab, tmp_path):
    port, stored_tab = free_port(), tab.context.new_page()
    with training(tmp_path, port) as process, serving(tmp_path) as url:
        tab.goto(f"http://127.0.0.1:{port}/")
        stored_tab.goto(f"{url}?run=a")
        for page in (tab, stored_tab):
            says(page, "Healthy", ".healthy")
        process.send_signal(signal.SIGSTOP)
        says(tab, "So it is frozen or busy", ".critical")
        assert "running" not in tab.inner_text("#about")
        says(stored_tab, "Its process is alive", ":not(.healthy)")
        process.send_signal(signal.SIGCONT)
        for page in (tab, stored_tab):
            says(page, "Healthy", ".healthy")
        process.stdin.close()
        says(stored_tab, "ValueError: bad row", ".critical")
        says(tab, "ValueError: bad row", ".critical")
    with training(tmp_path, port):
        says(tab, "Healthy", ".healthy")
    says(tab, "So it was killed", ".critical")
    with training(tmp_path, port, run="b"):
        says(tab, "now serves another run, b", ".critical")
        assert tab.inner_text("#name") == "a"


def test_a_page_outlives_its_run_with_the_verdict_the_last_steps_and_the_recordings(tab, tmp_path):
    job = Job()
    with ThreadPoolExecutor() as pool:
        monitor = stored(job.model, tmp_path, serve=True, port=0)
        job.train(monitor, 30)
        tab.goto(url := monitor.url)
        tab.wait_for_selector("#heat .hm image")
        job.model[2].weight.data[0, 0] = math.nan
        job.train(monitor, 10)
        pool.submit(monitor.close)
        tab.locator("#about", has_text="finished · step 40").wait_for()
    assert not answers(f"{url}/healthz")
    until(tab, "contact.askedAt != null")
    tab.evaluate("contact.askedAt = 0; showVerdict()")  # as after a long silence
    says(tab, "NaN or infinity since step 31", ".critical")
    until(tab, "$('heat').firstChild.data[0].x.at(-1) === 40")
    tab.click("#incidents .incident")
    tab.wait_for_selector("#recording .hm image")


@pytest.mark.slow
def test_the_parent_tells_an_open_page_of_a_kill(tab, tmp_path):
    script = RUN.format(directory=str(tmp_path), port=(port := free_port()), run="a")
    command = [sys.executable, "-m", "gradlens_otel", "run", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        try:
            job = int(parent.stdout.readline())
            tab.goto(f"http://127.0.0.1:{port}/")
            tab.wait_for_selector("#heat .hm image")
            for _ in range(2):  # a page that is busy starting Plotly asks nothing, and may count as closed
                tab.wait_for_function("(last) => contact.last > last", arg=tab.evaluate("contact.last"))
            os.kill(job, signal.SIGKILL)
            says(tab, "The run was killed by SIGKILL after step 30", ".critical")
            assert parent.wait(30) == -signal.SIGKILL
        finally:
            parent.kill()
    assert tab.evaluate("held.summary.attempt.error_type") == "SIGKILL"


def test_an_unknown_or_damaged_run_shows_nothing_of_another(tab, tmp_path):
    made = MadeUp(tmp_path / "good")
    made.add(300)
    made.close()
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "rank-0.sqlite").write_bytes(b"garbage" * 1000)
    with serving(tmp_path) as url:
        tab.goto(f"{url}?run=typo")
        says(tab, "There is no such run")
        tab.select_option("#run", "good")
        says(tab, "No trouble was found", ".healthy")
        tab.wait_for_selector("#heat .hm image")
        tab.select_option("#run", "damaged")
        says(tab, "is damaged", ".info")
        assert (tab.inner_text("#name"), tab.inner_text("#about")) == ("damaged", "")
        assert tab.locator("main > section:visible").count() == 1
