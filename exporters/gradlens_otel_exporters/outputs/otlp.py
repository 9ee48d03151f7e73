"""Pushes to an OpenTelemetry collector, as the standard OTEL_* variables say."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Histogram,
    InMemoryMetricReader,
    Metric,
    MetricExporter,
    MetricExportResult,
    MetricsData,
)
from opentelemetry.sdk.metrics.view import ExplicitBucketHistogramAggregation

from gradlens_otel.catalog import STEP_DURATION
from gradlens_otel.guard import Guard
from gradlens_otel.records import Update
from gradlens_otel_exporters.otel.instruments import supported
from gradlens_otel_exporters.otel.meters import NO_CARDINALITY_LIMITS, Meters
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.threads import Repeater, held_back

DEFAULT_INTERVAL_SECONDS = 15.0  # OpenTelemetry's minute is too long for the dashboards' rates

_PACKAGE = "opentelemetry.exporter.otlp"
_TRANSPORTS = {"http/protobuf": "http", "grpc": "grpc"}


def exporter_class() -> Callable[[], MetricExporter]:
    """The SDK's exporter for the protocol that the environment names."""
    names = ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = next(filter(None, map(os.environ.get, names)), "http/protobuf").strip().lower()
    if protocol not in _TRANSPORTS:
        raise ValueError(f"the OTLP protocol must be http/protobuf or grpc, not {protocol!r}")
    try:
        module = import_module(f"{_PACKAGE}.proto.{_TRANSPORTS[protocol]}.metric_exporter")
    except ImportError as error:
        package = f"opentelemetry-exporter-otlp-proto-{_TRANSPORTS[protocol]}"
        raise ImportError(f"OTLP needs `pip install {package}` ({error})") from None
    exporter: Callable[[], MetricExporter] = module.OTLPMetricExporter
    return exporter


class Otlp(Repeater):
    """Pushes from a thread of ours. The SDK's periodic reader would start again in each forked worker."""

    def __init__(self, context: Context) -> None:
        self._snapshot = context.snapshot
        self._new_exporter = exporter_class()
        self._modules = [name for name in list(sys.modules) if name.startswith(_PACKAGE)]
        self._variables = _variables()
        self._first = model = self._new_exporter()  # also does its imports, which must not overlap a fork
        # In SDK 1.30, the exporter's explicit buckets would replace ours.
        preferred, explicit = model._preferred_aggregation or {}, ExplicitBucketHistogramAggregation
        aggregation = {kind: one for kind, one in preferred.items() if type(one) is not explicit}

        def new_reader() -> InMemoryMetricReader:
            limits = supported(InMemoryMetricReader, cardinality_limits=NO_CARDINALITY_LIMITS)
            return InMemoryMetricReader(model._preferred_temporality, aggregation, **limits)

        deltas = (model._preferred_temporality or {}).get(sdk.Histogram) is AggregationTemporality.DELTA
        own_way = deltas or sdk.Histogram in aggregation
        self._meters = Meters(context, new_reader(), new_reader, reader_aggregates=own_way)
        super().__init__(context.guard, _interval(context.guard), self._push, self._last_push)

    def publish(self, update: Update) -> None:
        self._meters.publish(update)
        super().publish(update)

    def end(self) -> None:
        self._finish()  # before the linger, during which a job that is being cancelled may be killed

    def _push(self) -> None:
        collected = (reader.get_metrics_data() for reader in self._meters.show(self._snapshot()))
        resources = [resource for one in collected if one for resource in one.resource_metrics]
        if not resources:
            return
        # The SDK's encoder keeps only the last of equal resources, so all metrics go under one.
        scopes = [scope for resource in resources for scope in resource.scope_metrics]
        metrics = [metric for scope in scopes for metric in scope.metrics]
        if point := self._meters.durations.point():
            steps = Histogram([point], AggregationTemporality.CUMULATIVE)
            metrics.append(Metric(STEP_DURATION.name, STEP_DURATION.description, STEP_DURATION.unit, steps))
        batch = MetricsData([replace(resources[0], scope_metrics=[replace(scopes[0], metrics=metrics)])])
        said: list[logging.LogRecord] = []
        with held_back([*self._modules, "urllib3.connectionpool"], said.append):
            result = self._export(batch)
        if result is not MetricExportResult.SUCCESS:
            causes = (record.getMessage() for record in said if record.levelno >= logging.WARNING)
            raise ConnectionError(next(causes, "the collector did not take the metrics"))

    def _export(self, batch: MetricsData) -> MetricExportResult:
        # A connection for each push, so that between them there is none for a forked worker to inherit.
        exporter = self._new_exporter()
        try:
            # A new exporter reads the environment again, and must not take the metrics somewhere else.
            return (exporter if _variables() == self._variables else self._first).export(batch)
        finally:
            exporter.shutdown()

    def _last_push(self) -> None:
        try:
            self._push()
        finally:
            self._first.shutdown()


def _variables() -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in os.environ if name.startswith("OTEL_")}


def _interval(guard: Guard) -> float:
    text = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL")
    try:
        seconds = float(text) / 1000 if text else DEFAULT_INTERVAL_SECONDS
    except ValueError:
        seconds = 0
    if seconds > 0:
        return seconds
    message = f"OTEL_METRIC_EXPORT_INTERVAL must be milliseconds above 0, so {text!r} is ignored."
    guard.status.say_once("interval", message)
    return DEFAULT_INTERVAL_SECONDS
