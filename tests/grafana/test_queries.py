"""Every query, over a real two-rank run that Prometheus scrapes and that also pushes over OTLP."""

import contextlib
import math
import os
import re
import sys
import time
from pathlib import Path

import pytest
import yaml

from gradlens_otel import catalog
from gradlens_otel.catalog import RUN_FAILURE
from grafana.queries import STATUSES
from tests.exporters.staged import StagedRun, every_metric
from tests.grafana.committed import DASHBOARDS, expression_of, filled, queries
from tests.rules.inputs import incident, process, series
from tests.support.otlp import OtlpBackend
from tests.support.stack import Stack
from tests.support.tools import output_of, running, wait_for

RUN = "two-ranks"
NEEDS_A_GPU = "gradlens_gpu_"  # such queries run over a staged run, in which each series has a made-up value


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "targets").mkdir()
    discovery = {"job_name": "training", "file_sd_configs": [{"files": [f"{folder}/targets/*.json"]}]}
    with contextlib.ExitStack() as started, pytest.MonkeyPatch.context() as patch:
        pushed = started.enter_context(contextlib.closing(OtlpBackend(folder)))
        for name, value in pushed.environment().items():
            patch.setenv(name, value)
        for rank in (0, 1):
            command = [sys.executable, Path(__file__).with_name("rank.py"), folder, rank]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
            started.enter_context(running(command, folder / f"{rank}.log", lambda: True, env=environment))
        gpu = {metric: series for metric, series in every_metric().items() if NEEDS_A_GPU in str(metric)}
        started.enter_context(contextlib.closing(StagedRun("gpu", series=gpu, file_sd=folder / "targets")))
        failed = {
            RUN_FAILURE: {("KeyError", "'lr'"): 1},
            catalog.EARLIER_ATTEMPT: {("1", "stall", "1 to 60", "50"): time.time()},
            catalog.COLLECTOR_UP: {("mfu", "unknown_device"): 0},
            catalog.INCIDENT_INFO: {("replica_drift", "head", "They differ."): 1},
        }
        started.enter_context(contextlib.closing(StagedRun(RUN, 2, failed, file_sd=folder / "targets")))
        patch.undo()
        scraped = started.enter_context(
            contextlib.closing(Stack(folder, "prometheus-3", ports=0, more_jobs=[discovery]))
        )

        def on_both_ranks(expression):
            assert "Traceback" not in (
                logs := (folder / "0.log").read_text() + (folder / "1.log").read_text()
            ), logs
            return len(scraped.query(expression)) == 2

        wait_for(lambda: on_both_ranks(f"min_over_time({catalog.STEP}[3s]) > 250"), 120, "the baseline")
        (folder / "fault").touch()
        wait_for(lambda: scraped.pages(RUN), what="the page")
        yield {"scraped": scraped, "pushed": pushed}


@pytest.fixture(params=["scraped", "pushed"])
def store(stores, request):
    return stores[request.param]


def results(store, expression, instant):
    if instant:
        return [one | {"values": [one["value"]]} for one in store.query(expression)]
    now = math.floor(time.time())
    return store.api("query_range", query=expression, start=now - 60, end=now, step=1)["result"]


@pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)
def test_every_query_has_data(store, stores, dashboard):
    def has_data(target):
        expression = filled(dashboard, target["expr"], "gpu" if NEEDS_A_GPU in target["expr"] else RUN)
        found = results(store, expression, target.get("instant"))
        return any(math.isfinite(float(value)) for series in found for _, value in series["values"])

    def empty():
        # DCGM's figures have a test of their own, and nothing evaluates the rules on the pushed metrics.
        # Protection would skip the fault that this run is for.
        ours = (
            (name, one)
            for name, one in queries(dashboard)
            if not re.search("DCGM_|_protection_", one["expr"])
        )
        found = [name for name, one in ours if not has_data(one)]
        return [name for name in found if store is stores["scraped"] or ": Alerts" not in name]

    with contextlib.suppress(AssertionError):
        wait_for(lambda: not empty(), 10)
    assert empty() == []


def test_the_first_screen_says_what_is_wrong_and_where(store):
    [status] = store.query(expression_of("gradlens-run", "Status", RUN))
    assert int(status["value"][1]) == STATUSES["Critical"][0]
    rows = {
        row["metric"]["kind"]: row
        for row in store.query(expression_of("gradlens-run", "Open incidents", RUN))
    }
    assert rows["exploding_gradients"]["metric"]["layer"] == "blocks.7"
    assert float(rows["exploding_gradients"]["value"][1]) > 250


def test_layers_come_in_model_order(store):
    rows = results(store, expression_of("gradlens-layers", "Gradient norm, log10", RUN), instant=False)
    assert [row["metric"]["row"].split()[1] for row in rows] == [*(f"blocks.{n}" for n in range(12)), "head"]


def test_the_rank_with_the_slow_loader_stands_out(store):
    rows = store.query(expression_of("gradlens-ranks", "Wait for data, over the median rank's", RUN))
    assert [row["metric"]["rank"] for row in rows if float(row["value"][1]) > 0] == ["1"]


def alert(name, severity):
    return series("ALERTS", "1x30", run="a", alertname=name, severity=severity, alertstate="firing")


def verdict(level):
    return series("gradlens_run_verdict", "0x9 1 stale", run="a", rank="0", instance="one", verdict=level)


@pytest.mark.parametrize(
    ("status", "inputs"),
    [
        ("Healthy", process(0, 30)),
        ("Critical", [*process(0, 10, "finished"), verdict("critical")]),
        ("Unknown", [*process(0, 10, "finished"), verdict("unknown")]),
        ("Healthy", [*process(0, 10, "finished"), verdict("critical"), *process(12, 30, instance="two")]),
        ("Healthy", process(0, 5) + process(7, 30, instance="two")),
        ("Warning", process(0, 30) + incident("dead_units", "warning", 15, 25)),
        (
            "Critical",
            process(0, 30) + incident("dead_units", "warning", 15, 25) + incident("stall", "critical", 9, 25),
        ),
        ("Warning", [*process(0, 30), alert("GradlensStraggler", "warning")]),
        ("Crash loop", [*process(0, 19, "failed"), alert("GradlensCrashLoop", "critical")]),
        ("Warning", [*process(0, 10), alert("GradlensEndUnseen", "warning")]),
        ("Frozen", process(0, 30, frozen=True)),
        ("Dead", process(0, 10)),
        ("Dead", process(0, 10, "failed")),
        ("Stopped", process(0, 4, "finished") + process(6, 10, "stopped", instance="two")),
        ("Finished", process(0, 4, "stopped") + process(6, 10, "finished", instance="two")),
    ],
)
def test_the_status_of_a_run(promtool, tmp_path, status, inputs):
    sample = {"labels": '{run="a"}', "value": STATUSES[status][0]}
    holds(promtool, tmp_path, inputs, expression_of("gradlens-run", "Status", "a"), sample)


def holds(promtool, folder, inputs, expression, *samples):
    expected = {"expr": expression, "eval_time": "20m", "exp_samples": list(samples)}
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [expected]}
    (folder / "test.yml").write_text(yaml.safe_dump({"tests": [case]}))
    assert "SUCCESS" in output_of(promtool, "test", "rules", folder / "test.yml")


def test_a_peak_between_two_points_of_a_long_range_is_shown(promtool, tmp_path):
    inputs = [series("gradlens_gradient_norm_max", "2x13 900 2x10", run="a")]
    expression = expression_of("gradlens-run", "Gradient norm", "a", 1).replace("[10s]", "[10m]")
    holds(promtool, tmp_path, inputs, expression, {"labels": "{}", "value": 900})


def test_dcgms_figures_are_found_by_the_gpus_uuid(promtool, tmp_path):
    inputs = [series("gradlens_gpu_info", "1x30", run="a", rank="3", uuid="GPU-1")]
    inputs += [
        series("DCGM_FI_DEV_XID_ERRORS", f"{code}x30", UUID=f"GPU-{n}") for n, code in enumerate((0, 79))
    ]
    expression = expression_of("gradlens-ranks", "Last Xid error", "a")
    holds(promtool, tmp_path, inputs, expression, {"labels": '{rank="3"}', "value": 79})


def test_a_teams_lost_hours_count_each_rank_once_across_restarts(promtool, tmp_path):
    inputs = [
        series(
            "gradlens_lost_time_seconds",
            values,
            run="a",
            team="t",
            reason="stall",
            rank=rank,
            instance=rank + pod,
        )
        for rank in "01"
        for pod, values in (("old", "1800x5 stale"), ("new", "_x8 5400x20"))
    ]
    holds(
        promtool,
        tmp_path,
        inputs,
        expression_of("gradlens-fleet", "By team", ""),
        {"labels": '{team="t"}', "value": 3},
    )
