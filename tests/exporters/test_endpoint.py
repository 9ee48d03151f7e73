import json
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from gradlens_otel import catalog
from gradlens_otel.records import Snapshot
from gradlens_otel_exporters.otel.prometheus import Exposition
from tests.exporters.staged import EXPLOSION, context, every_metric
from tests.support.tools import output_of, wait_for
from tests.support.web import Scrape, fetch, free_port, scrape

PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "1", "User-Agent": "Prometheus/3"}


def test_every_metric_has_its_catalogue_name_and_promtool_finds_nothing(start, promtool):
    run = start(series=every_metric(), run='a "run"\n\\ é \udcff', rank=3)
    run.took([0.05])
    scraped = scrape(run.url)
    output_of(promtool, "check", "metrics", input=scraped.text)
    ours = [sample for sample in scraped.samples if sample.name != "target_info"]
    histogram = {f"{catalog.STEP_DURATION}_{part}" for part in ("bucket", "sum", "count")}
    assert {sample.name for sample in ours} == set(map(str, every_metric())) | histogram
    assert {(one.labels["run"], one.labels["rank"]) for one in ours} == {('a "run"\n\\ é ?', "3")}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_figure_that_is_not_finite_is_absent_and_never_the_last_good_one(start, bad, caplog):
    run = start(series={catalog.LOSS: {(): 2.5}})
    assert scrape(run.url).value(catalog.LOSS) == 2.5
    run.show({catalog.LOSS: {(): bad}, catalog.CUSTOM: {("bad",): bad, ("good",): 1}})
    run.took([bad, 0.25])
    scraped = scrape(run.url)
    assert scraped.value(catalog.LOSS) is None
    assert scraped.by("name", catalog.CUSTOM) == {"good": 1}
    assert scraped.value(f"{catalog.STEP_DURATION}_sum") == 0.25
    assert json.loads(fetch(f"{run.url}/api/v1/status")[1])["loss"] is None
    assert not caplog.records


def test_one_malformed_series_is_counted_and_spares_the_others(start):
    run = start(series={catalog.CUSTOM: {("broken",): None, ("good",): 1}})
    assert scrape(run.url).by("name", catalog.CUSTOM) == {"good": 1}
    assert run.health.guard("server").errors == 1


def test_labels_that_come_and_go_never_crowd_out_new_ones():
    exposition = Exposition(context())
    for turn in range(4):
        series = {("stall", "", f"message {turn}.{index}"): 1 for index in range(900)}
        text = exposition.render(Snapshot("running", {catalog.INCIDENT_INFO: series})).decode()
        assert set(Scrape(text).by("message", catalog.INCIDENT_INFO)) == {labels[2] for labels in series}


def test_concurrent_scrapes_are_each_whole(start):
    run = start(series=every_metric())
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: scrape(run.url).text, range(32)))) == 1


def test_incidents_are_served_as_strict_json(start):
    run = start()
    run.open(replace(EXPLOSION, peak=math.inf))
    [served] = json.loads(fetch(f"{run.url}/api/v1/incidents")[1])
    assert (served["layer"], served["step"], served["peak"]) == ("blocks.7", 40, None)


def test_a_failing_snapshot_is_counted_and_the_endpoint_recovers(start):
    run = start()
    good, run.snapshot = run.snapshot, None
    assert [fetch(f"{run.url}/metrics") for _ in range(7)] == [(500, "Internal Server Error")] * 7
    run.snapshot = good
    assert scrape(run.url).value(catalog.STEP) == 7
    assert run.health.guard("server").errors == 7


def test_the_local_rank_is_added_to_the_port_and_closing_frees_it(start, caplog):
    port = free_port()
    for _ in range(2):
        run = start(port=port - 2, rank=2)
        assert run.url == f"http://127.0.0.1:{port}"
        scrape(run.url)
        run.close()
    assert not caplog.records
    assert not [thread for thread in threading.enumerate() if thread.name == "gradlens-server"]


def test_a_busy_port_gives_way_to_a_free_one_with_a_warning(start, caplog):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        run = start(port=port)
    assert scrape(run.url).value(catalog.STEP) == 7
    [warning] = caplog.messages
    assert f"port {port} cannot be used" in warning
    assert f"on port {urlsplit(run.url).port}" in warning


@pytest.mark.parametrize("variable", ["KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID"])
def test_loopback_on_a_cluster_warns(start, caplog, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    start()
    assert "GRADLENS_HOST=0.0.0.0" in caplog.text


def test_a_disabled_sdk_is_named_as_the_cause(start, caplog, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    (run := start()).took([0.1])
    assert not scrape(run.url).samples
    assert "OTEL_SDK_DISABLED" in caplog.text


def test_close_waits_until_prometheus_has_the_final_state(start):
    run = start(linger=None)
    scrape(run.url, PROMETHEUS)
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(run.close)
        time.sleep(0.3)
        scrape(run.url)  # a person's look does not count
        assert not closing.done()
        assert scrape(run.url, PROMETHEUS).value(catalog.RUN_STATE, state="finished") == 1
        wait_for(closing.done, 5)


@pytest.mark.parametrize(("linger", "headers"), [(None, {}), (0.2, PROMETHEUS), (0, PROMETHEUS)])
def test_close_does_not_wait_for_a_person_or_past_the_linger(start, linger, headers):
    run = start(linger=linger)
    scrape(run.url, headers)
    began = time.monotonic()
    run.close()
    assert time.monotonic() - began < 5
