"""Prometheus and Alertmanager for one user's runs on one host, with the shipped rules."""

import json
import shutil
import socketserver
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3
import yaml

from gradlens_otel.checkup.front import Front, Login
from gradlens_otel.checkup.relay import TEST_ALERT, Relay
from gradlens_otel_exporters.outputs.local_targets import own_folder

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
        self._fronts: dict[str, Front] = {}

    def start(self, ports: Mapping[str, int], addresses: Mapping[str, str], token: str | None) -> None:
        """The ports are by server, the addresses by receiver, and the token is the runs'."""
        names = ("alertmanager", "prometheus")
        programs = {name: shutil.which(name) or shutil.which(f"prometheus-{name}") for name in names}
        if missing := [name for name, path in programs.items() if path is None]:
            raise PagingError(f"There is no {missing[0]} on the PATH. {_INSTALL}")
        self._directory.mkdir(parents=True, exist_ok=True)
        self._login = Login(self._private("login"))
        for name, port in ports.items():
            try:
                self._fronts[name] = self.enter_context(Front(port, self._login))
            except OSError as error:
                remedy = f"Pass another --{name}-port."
                raise PagingError(f"Port {port} cannot be used: {error.strerror}. {remedy}") from None
        relay = self.enter_context(Relay(addresses, self._login.header, self._holds, self._say))
        self._serve(relay)
        files = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (files / "alerts.yml").write_bytes(self._shipped[Path("deploy/prometheus/alerts.yml")])
        (files / "web.yml").write_text(yaml.safe_dump(self._login.for_servers))
        setups = {
            "alertmanager": (self._routing(relay), "--cluster.listen-address=", "--storage.path"),
            "prometheus": (self._scraping(token), "--log.level=warn", "--storage.tsdb.path"),
        }
        for name, (config, flag, storage) in setups.items():
            (files / f"{name}.yml").write_text(yaml.safe_dump(config))
            (self._directory / name).mkdir(exist_ok=True)
            (self._directory / name).chmod(0o700)
            flags = [f"--config.file={files / name}.yml", flag, f"{storage}={self._directory / name}"]
            self._launch(name, [str(programs[name]), *flags, f"--web.config.file={files / 'web.yml'}"])

    def send_test(self) -> None:
        run = f"test-{time.strftime('%H%M%S')}"
        alert = {
            "labels": {"alertname": TEST_ALERT, "run": run, "severity": "critical"},
            "annotations": {"description": "This is a test. A run's alerts arrive the same way."},
            "endsAt": (datetime.now(UTC) + timedelta(minutes=1)).isoformat(),
        }
        if self._ask("alertmanager", "/api/v2/alerts", [alert]) is None:
            raise PagingError(f"Alertmanager did not take the test. See {self._directory}/alertmanager.log.")

    def wait(self) -> None:
        """Raises once a server has ended, or the folder of targets is no longer the user's own."""
        while True:
            self._check()
            own_folder()
            time.sleep(1)

    def _scraping(self, token: str | None) -> dict[str, Any]:
        """Only what the user's own runs announce, since anyone's process may have the usual port."""
        config: dict[str, Any] = yaml.safe_load(self._shipped[Path("deploy/prometheus/prometheus.yml")])
        target = {"targets": [f"127.0.0.1:{self._fronts['alertmanager'].inner_port}"]}
        config["alerting"]["alertmanagers"] = [{"static_configs": [target], **self._login.for_clients}]
        (job,) = config["scrape_configs"]
        del job["static_configs"]
        if token:
            job["authorization"] = {"credentials": token}
        job["file_sd_configs"][0]["files"] = [str(own_folder() / "gradlens-*.json")]
        return config

    def _routing(self, relay: Relay) -> dict[str, Any]:
        config: dict[str, Any] = yaml.safe_load(self._shipped[Path("deploy/alertmanager/alertmanager.yml")])
        del config["route"]["routes"]
        hooks = [{"url": url, "http_config": self._login.for_clients} for url in relay.urls]
        return config | {"receivers": [{"name": config["route"]["receiver"], "webhook_configs": hooks}]}

    def _holds(self, query: str) -> bool:
        answer = self._ask("prometheus", "/api/v1/query?" + urlencode({"query": query}))
        return bool(answer and json.loads(answer)["data"]["result"])

    def _ask(self, name: str, path: str, content: object = None) -> bytes | None:
        """None unless the server answers with 200."""
        url = f"http://127.0.0.1:{self._fronts[name].inner_port}{path}"
        method, body = ("GET", None) if content is None else ("POST", json.dumps(content))
        headers = {"Authorization": self._login.header, "Content-Type": "application/json"}
        with urllib3.PoolManager(retries=False, timeout=10) as pool, suppress(urllib3.exceptions.HTTPError):
            answer = pool.request(method, url, body=body, headers=headers)
            return answer.data if answer.status == 200 else None
        return None

    def _private(self, name: str) -> Path:
        (file := self._directory / name).touch(0o600)
        file.chmod(0o600)
        return file

    def _serve(self, server: socketserver.BaseServer) -> None:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        self.callback(server.shutdown)

    def _launch(self, name: str, command: list[str]) -> None:
        front = self._fronts[name]
        command.append(f"--web.listen-address=127.0.0.1:{front.inner_port}")
        command.append(f"--web.external-url=http://127.0.0.1:{front.server_port}")
        with self._private(f"{name}.log").open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        self._processes[name] = self.enter_context(process)
        self.callback(process.terminate)
        deadline = time.monotonic() + _START_SECONDS
        while self._ask(name, "/-/ready") is None:
            self._check()
            if time.monotonic() > deadline:
                log_file = self._directory / f"{name}.log"
                raise PagingError(f"{name} is not ready after {_START_SECONDS:.0f} seconds. See {log_file}.")
            time.sleep(0.2)
        self._serve(front)

    def _check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise PagingError(f"{name} has ended, so no alert is sent. See {self._directory / name}.log.")
