"""Prometheus and Alertmanager for one host, with the shipped rules, and a receiver that prints what they send."""

import json
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import urllib3
import yaml

_START_SECONDS = 120.0  # Prometheus replays its data first
_INSTALL = (
    "Install both, as with `apt install prometheus prometheus-alertmanager`, or from prometheus.io/download."
)


class PagingError(Exception):
    pass


class Servers(ExitStack):
    """Leaving the block stops them."""

    def __init__(self, directory: Path, shipped: Mapping[Path, bytes], say: Callable[[str], object]) -> None:
        super().__init__()
        self._directory, self._shipped, self._say = directory.absolute(), shipped, say
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(
        self, prometheus_port: int, alertmanager_port: int, slack: str | None, webhook: str | None
    ) -> None:
        programs = {
            name: shutil.which(name) or shutil.which(f"prometheus-{name}")
            for name in ("alertmanager", "prometheus")
        }
        if missing := [name for name, path in programs.items() if path is None]:
            raise PagingError(f"There is no {missing[0]} on the PATH. {_INSTALL}")
        self._directory.mkdir(parents=True, exist_ok=True)
        private = Path(
            self.enter_context(tempfile.TemporaryDirectory())
        )  # the receivers' addresses are secrets
        (private / "alerts.yml").write_bytes(self._shipped[Path("deploy/prometheus/alerts.yml")])
        scraping = yaml.safe_load(self._shipped[Path("deploy/prometheus/prometheus.yml")])
        scraping["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = [
            f"127.0.0.1:{alertmanager_port}"
        ]
        setups = {
            "alertmanager": (
                self._routing(slack, webhook),
                alertmanager_port,
                "--cluster.listen-address=",
                "--storage.path",
            ),
            "prometheus": (scraping, prometheus_port, "--log.level=warn", "--storage.tsdb.path"),
        }
        for name, (config, port, flag, storage) in setups.items():
            (private / f"{name}.yml").write_text(yaml.safe_dump(config))
            flags = [f"--config.file={private / name}.yml", flag, f"{storage}={self._directory / name}"]
            self._launch(name, [str(programs[name]), *flags, f"--web.listen-address=127.0.0.1:{port}"], port)

    def send_test(self, alertmanager_port: int) -> None:
        alert = {
            "labels": {
                "alertname": "GradlensTest",
                "run": f"test-{time.strftime('%H%M%S')}",
                "severity": "critical",
            },
            "annotations": {"description": "This is a test. A run's alerts arrive the same way."},
            "endsAt": (datetime.now(UTC) + timedelta(minutes=1)).isoformat(),
        }
        urllib3.request(
            "POST", f"http://127.0.0.1:{alertmanager_port}/api/v2/alerts", json=[alert], timeout=10
        )

    def wait(self) -> None:
        """Raises once a server has ended."""
        while True:
            self._check()
            time.sleep(1)

    def _routing(self, slack: str | None, webhook: str | None) -> dict[str, Any]:
        config: dict[str, Any] = yaml.safe_load(self._shipped[Path("deploy/alertmanager/alertmanager.yml")])
        (in_slack,) = next(one["slack_configs"] for one in config["receivers"] if "slack_configs" in one)
        del in_slack["api_url_file"], config["route"]["routes"]
        hooks = [{"url": address} for address in (self._listen(), webhook) if address]
        slacks = [in_slack | {"api_url": slack}] if slack else []
        receiver = {"name": config["route"]["receiver"], "webhook_configs": hooks, "slack_configs": slacks}
        return config | {"receivers": [receiver]}

    def _listen(self) -> str:
        say = self._say

        class Printer(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                for alert in json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]:
                    labels, text = alert["labels"], alert["annotations"].get("description", "")
                    state = labels.get("severity") if alert["status"] == "firing" else "resolved"
                    line = f"{time.strftime('%H:%M:%S')} [{state}] {labels['alertname']}: {text}"
                    say("".join(one if one.isprintable() else " " for one in line))
                self.send_response_only(204)
                self.end_headers()

        server = self.enter_context(HTTPServer(("127.0.0.1", 0), Printer))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/"

    def _launch(self, name: str, command: list[str], port: int) -> None:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            raise PagingError(
                f"Port {port} cannot be used: {error.strerror}. Pass another --{name}-port."
            ) from None
        with (self._directory / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self._processes[name] = self.enter_context(process)
        self.callback(process.terminate)
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            self._check()
            with suppress(urllib3.exceptions.HTTPError):
                if (
                    urllib3.request(
                        "GET", f"http://127.0.0.1:{port}/-/ready", retries=False, timeout=5
                    ).status
                    == 200
                ):
                    return
            time.sleep(0.2)
        raise PagingError(
            f"{name} is not ready after {_START_SECONDS:.0f} seconds. See {self._directory / name}.log."
        )

    def _check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise PagingError(f"{name} has ended, so nobody is paged. See {self._directory / name}.log.")
