import contextlib
import os
import random
import socket
import subprocess
import sys
import time

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from gradlens_otel import catalog
from gradlens_otel.config import SettingError
from gradlens_otel.rules.alerts import alert_rules
from gradlens_otel.rules.options import RuleOptions
from gradlens_otel_exporters.exporters import otlp_wanted
from gradlens_otel_exporters.outputs import guest
from tests.exporters.staged import EXPLOSION, every_metric
from tests.support.otlp import OtlpBackend
from tests.support.tools import ROOT, running, wait_for
from tests.support.web import free_port, scrape

PROTOCOLS = ("http/protobuf", "grpc")


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    with contextlib.closing(OtlpBackend(tmp_path_factory.mktemp("otlp"))) as started:
        yield started


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_same_series_arrive_as_by_scraping(start, backend, monkeypatch, caplog, protocol):
    set_all(monkeypatch, backend.environment(protocol))
    before = random.getstate()
    run = start(run=protocol, series=every_metric())
    run.took([0.05, 7])
    scraped = [one for one in scrape(run.url).samples if one.name != "target_info"]
    known = {"run", "rank"}.union(*(metric.labels for metric in catalog.METRICS))

    def key(name, labels):
        return (
            name,
            float(labels.get("le", 0)),
            *sorted(pair for pair in labels.items() if pair[0] in known and pair[1]),
        )

    def pushed():
        found = backend.query(f'{{run="{protocol}"}}')
        return {key(one["metric"]["__name__"], one["metric"]): float(one["value"][1]) for one in found}

    wait_for(lambda: len(pushed()) >= len(scraped))
    assert pushed() == pytest.approx({key(one.name, one.labels): one.value for one in scraped})
    assert random.getstate() == before
    assert not caplog.records


def test_the_rules_tell_a_fault_a_death_and_a_clean_end_on_pushed_metrics(
    start, backend, monkeypatch, tmp_path
):
    def firing():
        return {
            (rule["alert"], one["metric"]["run"])
            for rule in alert_rules(RuleOptions(selector='run=~"killed|finished|exploding"'))
            for one in backend.query(rule["expr"])
        }

    set_all(monkeypatch, backend.environment())
    script = "from tests.exporters.staged import *; StagedRun('killed', serve=False); time.sleep(99)"
    finished = start(run="finished", serve=False)
    exploding = start(run="exploding", serve=False)
    with running(
        [sys.executable, "-c", script],
        tmp_path / "killed.log",
        lambda: backend.query('gradlens_step{run="killed"}'),
        env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'exporters'}"},
    ):
        assert firing() == set()
        finished.close()
    exploding.open(EXPLOSION)
    wait_for(lambda: not backend.query('gradlens_step{run=~"killed|finished"}'))
    assert firing() == {("GradlensRunDied", "killed"), ("GradlensExplodingGradients", "exploding")}


def test_an_incident_and_the_end_are_pushed_without_waiting_for_the_interval(start, backend, monkeypatch):
    set_all(monkeypatch, backend.environment() | {"OTEL_METRIC_EXPORT_INTERVAL": "600000"})
    run = start(run="prompt", serve=False)
    wait_for(lambda: backend.query('last_over_time(gradlens_step{run="prompt"}[1m])'))
    run.open(EXPLOSION)
    wait_for(lambda: backend.query('last_over_time(gradlens_incident_active{run="prompt"}[1m])'))
    run.close("stopped")
    wait_for(
        lambda: backend.query('last_over_time(gradlens_run_state{run="prompt",state="stopped"}[1m]) == 1')
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_later_change_of_the_environment_does_not_move_the_pushes(start, backend, monkeypatch, protocol):
    set_all(monkeypatch, backend.environment(protocol))
    run = start(run=f"moved-{protocol}", serve=False)
    with socket.socket() as elsewhere:
        elsewhere.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{elsewhere.getsockname()[1]}")
        run.close()
    wait_for(lambda: backend.query(f'gradlens_run_state{{run="moved-{protocol}",state="finished"}} == 1'))


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("collector", ["dead", "silent"])
def test_a_bad_collector_gives_one_warning_and_delays_exit_by_little(protocol, collector):
    script = (
        "import random, time; from tests.exporters.staged import StagedRun; before = random.getstate();"
        "run = StagedRun(serve=False); time.sleep(0.3); print(time.time()); run.close();"
        "assert random.getstate() == before"
    )
    with socket.socket() as address:
        address.bind(("127.0.0.1", 0))
        if collector == "silent":
            address.listen()
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{address.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert time.time() - float(done.stdout) < 5  # the exporter's own timeout is 10 s a push
    [warning] = done.stderr.splitlines()
    assert "otlp failed, and training goes on" in warning


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, False),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "a"}, False),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "a"}, True),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "a", "OTEL_METRICS_EXPORTER": "none"}, False),
        ({"OTEL_METRICS_EXPORTER": "console, otlp"}, True),
    ],
)
def test_there_is_no_push_unless_the_environment_asks(monkeypatch, variables, wanted):
    set_all(monkeypatch, variables)
    assert otlp_wanted() is wanted


def test_an_unknown_protocol_is_named_and_the_endpoint_still_serves(start, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    assert scrape(start().url).value(catalog.STEP) == 7
    assert "must be http/protobuf or grpc" in caplog.text


def test_runs_share_the_users_provider_and_leave_their_final_state_for_a_while(start, monkeypatch):
    def states():
        found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        points = (
            point for one in found if one.name == catalog.RUN_STATE.name for point in one.data.data_points
        )
        return {point.attributes["run"]: point.attributes["state"] for point in points if point.value}

    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    first, second, _ = (start(run=name, serve=False, meter_provider=provider) for name in "abc")
    first.close()
    monkeypatch.setattr(guest, "FINAL_STATE_SECONDS", 0)
    second.close()
    assert states() == {"a": "finished", "c": "running"}
    start(run="a", serve=False, meter_provider=provider)
    assert states() == {"a": "running", "c": "running"}


def test_something_that_is_no_provider_is_refused(start, monkeypatch):
    monkeypatch.setenv("GRADLENS_METER_PROVIDER", "global")
    with pytest.raises(SettingError, match="get_meter"):
        start()
