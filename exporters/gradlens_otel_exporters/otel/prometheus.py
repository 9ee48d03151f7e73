"""A snapshot as Prometheus text, through OpenTelemetry instruments and the SDK's Prometheus reader."""

from collections.abc import Sequence

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest

from gradlens_otel.catalog import Histogram
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel_exporters.otel.instruments import supported
from gradlens_otel_exporters.otel.meters import NO_CARDINALITY_LIMITS, Meters

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Reader(PrometheusMetricReader):
    """The SDK's reader, on a registry of its own."""

    def __init__(self, target_info: bool = False) -> None:
        self.private_registry = CollectorRegistry()
        newer = supported(
            PrometheusMetricReader,
            registry=self.private_registry,
            scope_info_enabled=False,  # three more labels on every series would double the body
            cardinality_limits=NO_CARDINALITY_LIMITS,
        )
        super().__init__(disable_target_info=not target_info, **newer)
        if "registry" not in newer:  # an older reader puts itself among the user's own metrics
            REGISTRY.unregister(self._collector)
            self.private_registry.register(self._collector)


class Exposition:
    """Renders snapshots, on one thread only: the reader shares an unlocked queue between collections."""

    def __init__(self, identity: Identity, guard: Guard, *, target_info: bool = True) -> None:
        # Older readers mix up the labels of a metric unless all its series have the same ones.
        older = not supported(PrometheusMetricReader, registry=None)
        self._meters = Meters(identity, guard, _Reader(target_info), _Reader, empty_labels=older)

    def record(self, metric: Histogram, values: Sequence[float]) -> None:
        self._meters.record(metric, values)

    def render(self, snapshot: Snapshot) -> bytes:
        return b"".join(generate_latest(reader.private_registry) for reader in self._meters.show(snapshot))
