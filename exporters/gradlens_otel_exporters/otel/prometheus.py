"""A snapshot as Prometheus text, through OpenTelemetry instruments and the SDK's Prometheus reader."""

from collections.abc import Iterator
from itertools import accumulate
from typing import cast

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gradlens_otel.catalog import STEP_DURATION
from gradlens_otel.records import Snapshot
from gradlens_otel_exporters.otel.instruments import supported
from gradlens_otel_exporters.otel.meters import NO_CARDINALITY_LIMITS, Meters
from gradlens_otel_exporters.outputs.base import Context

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

    def __init__(self, context: Context, *, target_info: bool = True) -> None:
        # Older readers mix up the labels of a metric unless all its series have the same ones.
        older = not supported(PrometheusMetricReader, registry=None)
        self._meters = Meters(context, _Reader(target_info), _Reader, empty_labels=older)
        self.publish = self._meters.publish

    def render(self, snapshot: Snapshot) -> bytes:
        collectors: list[Collector] = [reader.private_registry for reader in self._meters.show(snapshot)]
        return b"".join(map(generate_latest, [*collectors, self]))

    def collect(self) -> Iterator[Metric]:
        if point := self._meters.durations.point():
            labels = cast(dict[str, str], point.attributes)
            family = HistogramMetricFamily(str(STEP_DURATION), STEP_DURATION.description, labels=list(labels))
            bounds = [*map(str, point.explicit_bounds), "+Inf"]
            buckets = zip(bounds, accumulate(point.bucket_counts), strict=True)
            family.add_metric(list(labels.values()), list(buckets), point.sum)
            yield family
