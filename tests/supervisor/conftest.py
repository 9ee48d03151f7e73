import contextlib

import pytest

from tests.support.night import Night


@pytest.fixture
def night(tmp_path):
    with contextlib.closing(Night(tmp_path)) as made:
        yield made
