"""A snapshot as Prometheus text, through OpenTelemetry instruments and the SDK's Prometheus reader."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import ObservableCounter, ObservableGauge
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from gradlens_otel.catalog import METRICS, Gauge, Histogram, Metric
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Series, Snapshot
from gradlens_otel_exporters.instruments import Instruments, describe, private_provider, supported

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_VANISHED_SERIES = 1000

_GAUGES: tuple[Metric, ...] = tuple(metric for metric in METRICS if isinstance(metric, Gauge))
_TOTALS = tuple(metric for metric in METRICS if not isinstance(metric, Gauge))


class Exposition:
    """Renders snapshots.

    The SDK keeps a slot for every set of labels that it has ever seen, and an incident's labels come and go.
    A limit on slots would in the end hide new incidents, and no limit would leak. So the gauges, which have
    no state to lose, live on a provider of their own that is replaced once enough series have vanished.
    """

    def __init__(self, identity: Identity, guard: Guard) -> None:
        self._identity = identity
        self._guard = guard
        self._resource = describe(identity)
        self._lock = threading.Lock()  # the reader shares an unlocked queue between collections
        self._series: Mapping[Metric, Series] = {}
        self._slots: set[tuple[Metric, tuple[str, ...]]] = set()
        self._gauges: CollectorRegistry | None = None
        self._totals, self._instruments = self._register(_TOTALS, target_info=True)
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            guard.unavailable("sdk_disabled", "OTEL_SDK_DISABLED is true, so /metrics is empty.")

    def record(self, metric: Histogram, values: Sequence[float]) -> None:
        self._instruments.record(metric, values)

    def render(self, snapshot: Snapshot) -> bytes:
        with self._lock:
            self._series = snapshot.series
            live = {(metric, labels) for metric in _GAUGES for labels in self._read(metric)}
            self._slots |= live
            if self._gauges is None or len(self._slots) - len(live) > MAX_VANISHED_SERIES:
                self._gauges, _ = self._register(_GAUGES, target_info=False)
                self._slots = live
            return generate_latest(self._gauges) + generate_latest(self._totals)

    def _read(self, metric: Metric) -> Series:
        return self._series.get(metric, {})

    def _register(
        self, metrics: Sequence[Metric], *, target_info: bool
    ) -> tuple[CollectorRegistry, Instruments]:
        registry = CollectorRegistry()
        newer = supported(
            PrometheusMetricReader,
            registry=registry,
            scope_info_enabled=False,  # three more labels on every series would double the body
            cardinality_limits={ObservableGauge: sys.maxsize, ObservableCounter: sys.maxsize},
        )
        reader = PrometheusMetricReader(disable_target_info=not target_info, **newer)
        if "registry" not in newer:  # an older reader puts itself among the user's own metrics
            REGISTRY.unregister(reader._collector)
            registry.register(reader._collector)
        # The provider has no thread and no exit handler, so it needs no shutdown.
        provider = private_provider(reader, self._resource)
        return registry, Instruments(provider, metrics, self._identity, self._read, self._guard)
