"""The page never stays green about a run that it has lost, nor shows one run for another."""

import signal
from contextlib import contextmanager

import pytest

from tests.support.browser import serving
from tests.support.stored import MadeUp
from tests.support.training import python
from tests.support.web import free_port

RUN = """
import sys
from tests.support.stored import Job, stored
job = Job()
with stored(job.model, {directory!r}, run={run!r}, serve=True, port={port}, linger=0) as monitor:
    job.train(monitor, 30)
    print(monitor.directory, flush=True)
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
        says(tab, "Contact lost since", ".critical")
        assert "running" not in tab.inner_text("#about")
        says(stored_tab, "Its process is alive", ":not(.healthy)")
        process.send_signal(signal.SIGCONT)
        for page in (tab, stored_tab):
            says(page, "Healthy", ".healthy")
        process.stdin.close()
        says(stored_tab, "ValueError: bad row", ".critical")
        tab.locator("#verdict.critical").wait_for(timeout=40_000)
    with training(tmp_path, port):
        says(tab, "Healthy", ".healthy")
    with training(tmp_path, port, run="b"):
        says(tab, "now serves another run, b", ".critical")
        assert tab.inner_text("#name") == "a"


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
