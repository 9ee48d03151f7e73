"""The private OpenTelemetry providers behind one output. The user's global provider is never touched."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import (
    AlwaysOffExemplarFilter,
    MeterProvider,
    ObservableCounter,
    ObservableGauge,
)
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.resources import Resource

from gradlens_otel.catalog import METRICS, Gauge, Metric
from gradlens_otel.records import Identity, Series, Snapshot
from gradlens_otel_exporters.encoding import encodable
from gradlens_otel_exporters.otel.durations import Durations
from gradlens_otel_exporters.otel.instruments import Instruments, Points, recorder
from gradlens_otel_exporters.outputs.base import Context

MAX_VANISHED_SERIES = 1000
NO_CARDINALITY_LIMITS = {ObservableGauge: sys.maxsize, ObservableCounter: sys.maxsize}

_GAUGES: tuple[Metric, ...] = tuple(metric for metric in METRICS if isinstance(metric, Gauge))
_TOTALS = tuple(metric for metric in METRICS if not isinstance(metric, Gauge))

Reader = TypeVar("Reader", bound=MetricReader)


class Meters(Generic[Reader]):
    """Shows snapshots to readers.

    The SDK keeps a slot for every set of labels that it has ever seen, and an incident's labels come and go.
    A limit on slots would in the end hide new incidents, and no limit would leak. So the gauges, which have
    no state to lose, live on a provider of their own that is replaced once enough series have vanished.

    The SDK takes a histogram's values one at a time, and slowly. So the steps are counted in `durations`,
    unless the reader is to aggregate them in a way of its own.
    """

    def __init__(
        self,
        context: Context,
        totals: Reader,
        new_reader: Callable[[], Reader],
        empty_labels: bool = False,
        reader_aggregates: bool = False,
    ) -> None:
        self._points = Points(context.identity, context.guard, empty_labels)
        self.durations = Durations(self._points.common)
        self._resource = _describe(context.identity)
        self._new_reader = new_reader
        self._series: Mapping[Metric, Series] = {}
        self._slots: set[tuple[Metric, tuple[str, ...]]] = set()
        self._gauges: Reader | None = None
        self._totals = totals
        plain = partial(self._register(_TOTALS, totals).record, self._points)
        if disabled := os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            message = "OTEL_SDK_DISABLED is true, so no metrics are exported."
            context.guard.status.unavailable("sdk_disabled", message)
        self.publish = recorder(context, plain if reader_aggregates or disabled else self.durations.add)

    def show(self, snapshot: Snapshot) -> tuple[Reader, Reader]:
        """The readers that will now collect `snapshot`. For one thread only."""
        self._series = snapshot.series
        live = {(metric, labels) for metric in _GAUGES for labels in self._series.get(metric, {})}
        self._slots |= live
        if self._gauges is None or len(self._slots) - len(live) > MAX_VANISHED_SERIES:
            self._gauges = self._new_reader()
            self._register(_GAUGES, self._gauges)
            self._slots = live
        return self._gauges, self._totals

    def _observe(self, metric: Metric) -> list[Observation]:
        return self._points.observe(metric, self._series.get(metric, {}))

    def _register(self, metrics: Sequence[Metric], reader: Reader) -> Instruments:
        # Sampling exemplars draws from Python's global random generator, which belongs to the training run.
        # The provider has no thread and no exit handler, so it needs no shutdown.
        provider = MeterProvider([reader], self._resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False)
        return Instruments(provider, metrics, self._observe)


def _describe(identity: Identity) -> Resource:
    """The resource of this process. OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES have the last word."""
    attributes = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    named = os.environ.get("OTEL_SERVICE_NAME") or "service.name=" in attributes
    defaults = Resource({"host.name": encodable(identity.host)})
    return defaults.merge(Resource.create({} if named else {"service.name": "gradlens-otel"}))
