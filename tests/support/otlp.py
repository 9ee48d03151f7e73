"""Real OTLP receivers on loopback: VictoriaMetrics for HTTP, and the rotel collector before it for gRPC."""

import contextlib
import json
import socket
from urllib.parse import urlencode

from tests.support.tools import running, tool
from tests.support.web import answers, fetch, free_port

STALE_SECONDS = 3  # Prometheus has 5 minutes


class OtlpBackend:
    def __init__(self, directory):
        self.url = f"http://127.0.0.1:{free_port()}"
        grpc = free_port()
        self._endpoints = {"http/protobuf": f"{self.url}/opentelemetry", "grpc": f"http://127.0.0.1:{grpc}"}
        store = [
            tool("victoria-metrics", "victoria-metrics"),
            f"-httpListenAddr={self.url.removeprefix('http://')}",
            f"-search.maxStalenessInterval={STALE_SECONDS}s",
            *("-opentelemetry.usePrometheusNaming", "-search.latencyOffset=0s", "-search.disableCache"),
            f"-storageDataPath={directory}/victoria-metrics",
            "-memory.allowedBytes=200MB",
        ]
        collector = [
            *(
                tool("rotel", "rotel-agent"),
                "start",
                "--exporter",
                "otlp",
                "--otlp-exporter-protocol",
                "http",
            ),
            *(
                "--otlp-grpc-endpoint",
                f"127.0.0.1:{grpc}",
                "--otlp-http-endpoint",
                f"127.0.0.1:{free_port()}",
            ),
            *("--otlp-exporter-endpoint", self._endpoints["http/protobuf"]),
        ]

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", grpc)) == 0

        with contextlib.ExitStack() as started:
            started.enter_context(
                running(store, directory / "store.log", lambda: answers(f"{self.url}/health"))
            )
            started.enter_context(running(collector, directory / "collector.log", listening))
            self.close = started.pop_all().close

    def environment(self, protocol="http/protobuf"):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self._endpoints[protocol],
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
        }

    def api(self, path, **parameters):
        fetch(f"{self.url}/internal/force_flush")
        status, text = fetch(f"{self.url}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]
