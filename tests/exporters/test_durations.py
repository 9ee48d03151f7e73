"""The histogram of step durations, against the SDK's own, which a user's provider gets."""

import math
import random

import pytest
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader, MetricExportResult
from prometheus_client import generate_latest

from gradlens_otel.catalog import STEP_DURATION
from tests.support.web import Scrape, free_port, scrape

_draw = random.Random(0)
BATCHES = [
    [0.0, *STEP_DURATION.buckets, *(math.nextafter(edge, math.inf) for edge in STEP_DURATION.buckets)],
    [None, -1, math.nan, math.inf],
    [_draw.lognormvariate(-1, 3) for _ in range(500)],
    [0.25],
]


@pytest.fixture
def pushed(monkeypatch):
    batches = []
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(
        OTLPMetricExporter, "export", lambda _, batch: batches.append(batch) or MetricExportResult.SUCCESS
    )
    return batches


def durations_in(*batches):
    scopes = [scope for batch in batches for scope in batch.resource_metrics[0].scope_metrics]
    return [one for scope in scopes for one in scope.metrics if one.name == STEP_DURATION.name]


def test_every_output_gives_what_the_sdk_would(start, pushed, tmp_path):
    def series(scraped):
        found = (one for one in scraped.samples if one.name.startswith(str(STEP_DURATION)))
        return [(one.name, *map(one.labels.get, ("le", "run", "rank")), one.value) for one in found]

    def content(metric):
        [point] = metric.data.data_points
        timeless = {name: value for name, value in vars(point).items() if "time" not in name}
        return metric.description, metric.unit, metric.data.aggregation_temporality, timeless

    memory = InMemoryMetricReader()
    provider = MeterProvider([memory, PrometheusMetricReader()], shutdown_on_exit=False)
    run = start(meter_provider=provider, textfile=tmp_path)
    assert series(scrape(run.url)) == []
    for batch in BATCHES:
        run.took(batch)
    served, by_the_sdk = series(scrape(run.url)), series(Scrape(generate_latest().decode()))
    run.close()
    [collected] = durations_in(memory.get_metrics_data())
    provider.shutdown()
    assert collected.data.data_points[0].count == 526
    assert served == by_the_sdk == series(Scrape(next(tmp_path.glob("*.prom")).read_text()))
    assert [content(one) for one in durations_in(pushed[-1])] == [content(collected)]


@pytest.mark.parametrize(
    ("variable", "value", "kind", "temporality"),
    [
        ("TEMPORALITY_PREFERENCE", "delta", "Histogram", "DELTA"),
        (
            "DEFAULT_HISTOGRAM_AGGREGATION",
            "base2_exponential_bucket_histogram",
            "ExponentialHistogram",
            "CUMULATIVE",
        ),
    ],
)
def test_the_standard_variables_still_choose_the_form(
    start, pushed, monkeypatch, variable, value, kind, temporality
):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_METRICS_{variable}", value)
    run = start(serve=False)
    run.took([0.25, 4])
    run.close()
    forms = {(type(one.data).__name__, one.data.aggregation_temporality) for one in durations_in(*pushed)}
    assert forms == {(kind, AggregationTemporality[temporality])}
