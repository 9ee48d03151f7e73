"""A run that is told to stop reads `stopped`, whatever it was doing."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

import gradlens_otel as gl
from tests.support.tools import ROOT, wait_for
from tests.support.web import scrape

PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}
SCRIPT = """
import multiprocessing, os, signal, sys, time, torch
from tests.support.training import mlp, serve, train
{before}
with serve(model := mlp(), run="a", store=True, linger=None, handle_sigterm=True) as monitor:
    train(model, monitor, 5)
    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers={workers}))
    next(batches)
    print(monitor.url, monitor.directory, flush=True)
    {wait}
"""
LOOP, NATIVE = "for _ in batches: time.sleep(0.01)", "torch.futures.Future().wait()"


@contextlib.contextmanager
def job(wait, workers=0, before=""):
    command = [sys.executable, "-c", SCRIPT.format(wait=wait, workers=workers, before=before)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=ROOT, start_new_session=True
    ) as process:
        try:
            yield process, *process.stdout.readline().split()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(("wait", "workers"), [(LOOP, 2), (NATIVE, 0), (NATIVE, 2)])
def test_the_stop_is_stored_and_scraped_and_then_the_signal_ends_the_process(wait, workers):
    with job(wait, workers) as (process, url, folder):
        assert scrape(url, PROMETHEUS).value("gradlens_run_state", state="running") == 1
        os.killpg(process.pid, signal.SIGTERM)
        wait_for(lambda: gl.open_run(folder).state == "stopped")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2.5)
        assert scrape(url, PROMETHEUS).value("gradlens_run_state", state="stopped") == 1
        assert process.wait(30) == -signal.SIGTERM
    assert gl.open_run(folder).verdict.level == "healthy"


def test_a_process_with_a_handler_of_its_own_reads_stopped_and_is_left_alive():
    with job(NATIVE, before="signal.signal(signal.SIGTERM, lambda *_: None)") as (process, _, folder):
        process.terminate()
        wait_for(lambda: gl.open_run(folder).state == "stopped")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2.5)


def test_a_childs_sigterm_is_not_its_parents():
    child = "lambda: signal.signal(signal.SIGTERM, lambda *_: None) or signal.raise_signal(signal.SIGTERM)"
    with job(
        f"multiprocessing.get_context('fork').Process(target={child}).start(); time.sleep(2)"
    ) as started:
        process, _, folder = started
        assert process.wait(60) == 0
    assert gl.open_run(folder).state == "finished"
