import contextlib

import pytest

from tests.exporters.staged import StagedRun


@pytest.fixture
def start():
    """Starts the exporters of a staged run, with the given settings."""
    with contextlib.ExitStack() as runs:
        yield lambda **settings: runs.enter_context(contextlib.closing(StagedRun(**settings)))
