"""Finds the programs that `make tools` fetched."""

import os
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
