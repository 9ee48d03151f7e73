"""A launcher kills a stopped rank after 30 seconds."""

import time
from types import SimpleNamespace

import pytest

from gradlens_otel import catalog
from gradlens_otel.guard import Health
from gradlens_otel.records import Snapshot
from gradlens_otel_exporters.http import scrapers
from gradlens_otel_exporters.outputs import textfile
from tests.exporters.staged import context

TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}


@pytest.mark.parametrize(
    ("variables", "interval", "warnings"),
    [
        (TORCHRUN, 60, 1),
        ({"SLURM_JOB_ID": "7"}, 60, 1),
        (TORCHRUN, 15, 0),
        (TORCHRUN | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "115"}, 60, 0),
        (TORCHRUN | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "115", "SLURM_JOB_ID": "7"}, 60, 1),
        ({"KUBERNETES_SERVICE_HOST": "a"}, 60, 1),
        ({}, 60, 0),
    ],
)
def test_scrapes_too_rare_to_see_a_stop_are_told_to_the_user_and_the_rules(
    monkeypatch, caplog, variables, interval, warnings
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(scrapers, "time", SimpleNamespace(monotonic=iter(range(0, 999, interval)).__next__))
    clients = scrapers.Scrapers(health := Health())
    for _ in range(6):
        clients.asked("prometheus", declared=True)
    assert caplog.text.count("cannot tell a stop from a kill") == warnings
    assert [guard.status.reason for guard in health.guards] == ["rare_scrapes"] * warnings


@pytest.mark.parametrize(("state", "seconds"), [("stopped", 20), ("finished", 65)])
def test_a_stopped_run_tidies_its_textfile_before_it_is_killed(tmp_path, monkeypatch, state, seconds):
    waits = []
    monkeypatch.setattr(textfile, "time", SimpleNamespace(monotonic=lambda: 0, sleep=waits.append))
    snapshot = Snapshot(state, {catalog.INCIDENT_ACTIVE: {("nonfinite", "critical"): 1}})
    file = textfile.Textfile(context(snapshot, textfile=tmp_path))
    file.linger(ended=0)
    file.close(time.monotonic() + 20)
    assert waits == [seconds]
