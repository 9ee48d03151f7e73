"""The last metrics of monitors that have ended, from their last push over OTLP."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from prometheus_client.samples import Sample

from gradlens_otel.catalog import METRICS, RUN_INFO, RUN_START, Counter, Gauge
from tests.support.web import Scrape

_NAMES = {
    (metric.name, Gauge if isinstance(metric, Gauge) else type(metric)): str(metric) for metric in METRICS
}


class Endings:
    def __init__(self):
        self._last = last = {}

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                metrics = _decoded(self.rfile.read(int(self.headers["Content-Length"])))
                last[int(metrics.find(RUN_INFO)[0].labels["rank"]), metrics.value(RUN_START)] = metrics
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}"}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def metrics(self):
        """A `Scrape` for each monitor, by rank and then by start."""
        return [metrics for _, metrics in sorted(self._last.items())]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def _decoded(body):
    decoded = Scrape("")
    for metric in ExportMetricsServiceRequest.FromString(body).resource_metrics[0].scope_metrics[0].metrics:
        for kind, points in ((Gauge, metric.gauge.data_points), (Counter, metric.sum.data_points)):
            for point in points:
                labels = {one.key: one.value.string_value for one in point.attributes}
                decoded.samples.append(
                    Sample(_NAMES[metric.name, kind], labels, point.as_double or point.as_int)
                )
    return decoded
