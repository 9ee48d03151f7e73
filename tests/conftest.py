import contextlib
import functools
import gc
import os
import sys

import pytest
from click.testing import CliRunner, Result

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.support")

from tests.support.stack import Stack  # noqa: E402
from tests.support.tools import PROMETHEUS_VERSIONS, ROOT, tool  # noqa: E402
from tests.support.web import Receiver  # noqa: E402

if hasattr(
    CliRunner(), "mix_stderr"
):  # click 8.1, whose runner is made to keep stderr apart as later ones do
    CliRunner.__init__ = functools.partialmethod(CliRunner.__init__, mix_stderr=False)
    Result.output = property(lambda result: result.stdout + result.stderr)

# What `make test-all` adds to `make test`, besides the tests that carry the mark `extended` themselves.
_EXTENDED_FIXTURES = {"promtool", "stack", "backend", "services", "browser"}
_EXTENDED = (  # starts of ids, under tests/
    # Real servers and programs
    "deploy/test_assets.py::test_a_wheel",
    "deploy/test_chart.py",
    "deploy/test_cluster.py",
    "deploy/test_doctor.py::test_rules_that_are_not_loaded",
    "deploy/test_image.py",
    "deploy/test_receivers.py",
    "e2e/",
    "endurance/test_soak.py::test_a_short_soak",
    "exporters/test_folders.py::test_node_exporter",
    "exporters/test_folders.py::test_prometheus",
    "grafana/test_form.py::test_grafanas_schema",
    "grafana/test_queries.py",
    "rules/test_files.py::test_alertmanager_routes",
    # Packages of requirements-dev.txt
    "cli/test_demo.py::test_an_installed_package",
    "exporters/test_api_properties.py",
    "history/test_logs_structured.py::test_trainer_state",
    "integrations/test_examples.py",
    "integrations/test_frameworks.py",
    "monitor/test_mfu.py::test_a_transformer",
    "page/test_browser.py",
    "page/test_contact.py",
    "page/test_sharing.py",
    "page/test_story.py",
    "profiler/test_counts.py::test_a_7b_model",
    "profiler/test_counts.py::test_a_model_that_looks_at_its_mask",
    "profiler/test_counts.py::test_gpt2",
    "profiler/test_counts.py::test_published_figures",
    "test_surface.py",
    # Long ones
    "collectors/test_device_path.py::test_cuda_is_never_initialised",
    "collectors/test_sampled.py::test_extra_memory",
    "collectors/test_thinning.py",
    "collectors/test_transforms.py",
    "detectors/test_judge.py::test_memory_is_bounded",
    "diagnosis/test_explain.py::test_a_planted_fault",
    "distributed/test_ranks.py",
    "exporters/test_otlp.py::test_a_bad_collector",
    "history/test_backlog.py",
    "integrations/test_run.py",
    "monitor/test_endings.py",
    "monitor/test_preemption.py",
    "truth/test_checkpoint_files.py::test_a_change_that_nobody_told_of",
    "worker/test_bounds.py::test_history_leaves_nothing",
)


def pytest_ignore_collect(collection_path, config):
    """A file that is left out whole is not imported either, as its packages may be missing."""
    name = collection_path.as_posix().removeprefix(f"{ROOT.as_posix()}/tests/")
    return ("not extended" in config.option.markexpr and name.startswith(_EXTENDED)) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    assert len({item.nodeid for item in items}) == len(items), (
        "xdist runs only one of the tests that share an id"
    )
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(_EXTENDED) or _EXTENDED_FIXTURES & {
            *item.fixturenames
        }:
            item.add_marker("extended")


def pytest_collection_finish():
    """Each monitor searches the heap, which by now is mostly imported code."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _nothing_stays_compiled():
    """A monitor takes other paths in a process that has compiled."""
    yield
    if getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0):
        sys.modules["torch"].compiler.reset()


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


@pytest.fixture(autouse=True)
def _no_word_of_the_cost(monkeypatch):
    """It goes by the clock, and would come now and then in the tests that count warnings."""
    monkeypatch.setattr("gradlens_otel.worker.cost.MUCH", float("inf"))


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
