"""OpenTelemetry instruments made from the catalogue. They work on any provider, with any reader."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.resources import Resource

from gradlens_otel import __version__
from gradlens_otel.catalog import Counter, Histogram, Metric
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Series
from gradlens_otel_exporters.encoding import encodable


def supported(function: Callable[..., object], **arguments: object) -> dict[str, Any]:
    """Those of the arguments that the installed version of `function` takes."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def describe(identity: Identity) -> Resource:
    """The resource of this process. OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES have the last word."""
    named = os.environ.get("OTEL_SERVICE_NAME") or "service.name=" in os.environ.get(
        "OTEL_RESOURCE_ATTRIBUTES", ""
    )
    defaults = Resource({"host.name": encodable(identity.host)})
    return defaults.merge(Resource.create({} if named else {"service.name": "gradlens-otel"}))


def private_provider(reader: MetricReader, resource: Resource) -> MeterProvider:
    # Sampling exemplars draws from Python's global random generator, which belongs to the training run.
    return MeterProvider([reader], resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False)


class Instruments:
    """One instrument for each of `metrics`. Gauges and counters observe what `read` gives."""

    def __init__(
        self,
        provider: MeterProvider,
        metrics: Iterable[Metric],
        identity: Identity,
        read: Callable[[Metric], Series],
        guard: Guard,
    ) -> None:
        self._read = read
        self._guard = guard
        # On the points and not the resource, so that they are labels on every path to Prometheus.
        self._common = {"run": encodable(identity.run), "rank": str(identity.rank)}
        self._histograms = {}
        meter = provider.get_meter("gradlens_otel", __version__)
        for metric in metrics:
            if isinstance(metric, Histogram):
                self._histograms[metric] = meter.create_histogram(
                    metric.name,
                    metric.unit,
                    metric.description,
                    explicit_bucket_boundaries_advisory=metric.buckets,
                )
                continue
            callbacks = [partial(self._observe, metric)]
            if isinstance(metric, Counter):
                meter.create_observable_counter(metric.name, callbacks, metric.unit, metric.description)
            else:
                meter.create_observable_gauge(metric.name, callbacks, metric.unit, metric.description)

    def record(self, metric: Histogram, values: Sequence[float]) -> None:
        histogram = self._histograms[metric]
        for value in values:
            if 0 <= value < math.inf:
                histogram.record(value, self._common)

    def _observe(self, metric: Metric, _options: CallbackOptions) -> list[Observation]:
        observations = []
        for labels, value in self._read(metric).items():
            try:
                if math.isfinite(value):  # the SDK would drop it too, with a warning at every collection
                    pairs = zip(metric.labels, labels, strict=True)
                    attributes = {name: encodable(text) for name, text in pairs if text}
                    observations.append(Observation(float(value), self._common | attributes))
            except Exception as error:  # one bad series must not take the others with it
                self._guard.count(error)
        return observations
