"""OpenTelemetry instruments made from the catalogue. They work on any provider, with any reader."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opentelemetry.metrics import MeterProvider, Observation

from gradlens_otel._version import __version__
from gradlens_otel.catalog import STEP_DURATION, Counter, Histogram, Metric
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Series, Update
from gradlens_otel_exporters.encoding import encodable, run_label
from gradlens_otel_exporters.outputs.base import Context


def supported(function: Callable[..., object], **arguments: object) -> dict[str, Any]:
    """Those of the arguments that the installed version of `function` takes."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


class Points:
    """Turns the series of one process into observations."""

    def __init__(self, identity: Identity, guard: Guard, empty_labels: bool = False) -> None:
        self._guard, self._empty_labels = guard, empty_labels
        # On the points and not the resource, so that they are labels on every path to Prometheus.
        self.common = {"run": run_label(identity.run), "rank": str(identity.rank)}
        self.common |= {name: encodable(value) for name, value in identity.labels.items()}

    def observe(self, metric: Metric, series: Series) -> list[Observation]:
        observations = []
        for labels, value in series.items():
            try:
                if math.isfinite(value):  # the SDK would drop it too, with a warning at every collection
                    pairs = zip(metric.labels, labels, strict=True)
                    attributes = {name: encodable(text) for name, text in pairs if text or self._empty_labels}
                    observations.append(Observation(float(value), self.common | attributes))
            except Exception as error:  # one bad series must not take the others with it
                self._guard.count(error)
        return observations


class Instruments:
    """One instrument for each of `metrics`. Gauges and counters report what `observe` gives."""

    def __init__(
        self,
        provider: MeterProvider,
        metrics: Iterable[Metric],
        observe: Callable[[Metric], list[Observation]],
    ) -> None:

        self._histograms = {}
        meter = provider.get_meter("gradlens_otel", __version__)
        for metric in metrics:
            callbacks = [lambda _options, metric=metric: observe(metric)]
            if isinstance(metric, Histogram):
                self._histograms[metric] = meter.create_histogram(
                    metric.name,
                    metric.unit,
                    metric.description,
                    explicit_bucket_boundaries_advisory=metric.buckets,
                )
            elif isinstance(metric, Counter):
                meter.create_observable_counter(metric.name, callbacks, metric.unit, metric.description)
            else:
                meter.create_observable_gauge(metric.name, callbacks, metric.unit, metric.description)

    def record(self, points: Points, durations: Sequence[float]) -> None:
        for seconds in durations:
            self._histograms[STEP_DURATION].record(seconds, points.common)


def recorder(context: Context, record: Callable[[Sequence[float]], None]) -> Callable[[Update], None]:
    """Hands the durations of an update's steps to `record`, whose errors do not count against the output."""
    guard = context.health.guard("histograms", background=True)

    def publish(update: Update) -> None:
        measured = [one.step_seconds for one in update.samples]
        if durations := [one for one in measured if one is not None and 0 <= one < math.inf]:
            guard(record, durations)

    return publish
