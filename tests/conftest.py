import contextlib
import functools
import os

import pytest
from click.testing import CliRunner, Result

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.support")

from tests.support.stack import Stack  # noqa: E402
from tests.support.tools import PROMETHEUS_VERSIONS, tool  # noqa: E402
from tests.support.web import Receiver  # noqa: E402

if hasattr(
    CliRunner(), "mix_stderr"
):  # click 8.1, whose runner is made to keep stderr apart as later ones do
    CliRunner.__init__ = functools.partialmethod(CliRunner.__init__, mix_stderr=False)
    Result.output = property(lambda result: result.stdout + result.stderr)


@pytest.fixture(autouse=True, scope="session")
def _no_runs_in_the_checkout(tmp_path_factory):
    """For what wider fixtures start, before any test's own settings apply."""
    os.environ["GRADLENS_DIRECTORY"] = str(tmp_path_factory.mktemp("runs"))


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path_factory):
    """The developer's own settings and cluster must not reach a test."""
    for name in list(os.environ):
        if name.startswith(("GRADLENS_", "OTEL_", "SLURM_", "KUBERNETES_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GRADLENS_DIRECTORY", str(tmp_path_factory.mktemp("runs")))


@pytest.fixture
def receiver():
    with contextlib.closing(Receiver()) as started:
        yield started


@pytest.fixture(params=PROMETHEUS_VERSIONS)
def promtool(request):
    """The path of promtool, once for the oldest Prometheus that we support and once for a current one."""
    return tool(request.param, "promtool")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Prometheus 2.42 with the shipped rules, Alertmanager, and a webhook."""
    with contextlib.closing(Stack(tmp_path_factory.mktemp("stack"))) as started:
        yield started
