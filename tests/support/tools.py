"""Finds the programs that `make tools` fetched."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROMETHEUS_VERSIONS = ("prometheus-2", "prometheus-3")


def missing(what):
    """Leave a test out for want of a real component. In CI that is a failure."""
    if os.environ.get("CI") == "true":
        pytest.fail(what)
    pytest.skip(what)


def tool(folder, program):
    path = ROOT / ".tools" / folder / program
    if not path.exists():
        missing(f"{folder}/{program} is not in .tools; `make tools` fetches it")
    return str(path)


def wait_for(condition, seconds=30, what="the condition"):
    """Poll until `condition()` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return result


def output_of(*command, **options):
    """What a command prints. It must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def running(command, log_file, ready, seconds=60, **options):
    """A program that runs from when `ready()` is true until the block ends."""
    with log_file.open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, cwd=log_file.parent, **options
        )

    def started():
        assert process.poll() is None, log_file.read_text()
        return ready()

    try:
        wait_for(started, seconds, what=log_file.stem)
        yield process
    finally:
        process.kill()
        process.wait()
