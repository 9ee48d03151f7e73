"""Real Prometheus and Alertmanager on loopback, paging a receiver of ours."""

import contextlib
import json
from urllib.parse import urlencode

import yaml

from tests.support.tools import ROOT, running, tool, wait_for
from tests.support.web import Receiver, answers, fetch, free_port

SHIPPED_RULES = ROOT / "deploy/prometheus/alerts.yml"
SHIPPED_ALERTMANAGER = ROOT / "deploy/alertmanager/alertmanager.yml"


class Stack:
    """Scrapes and evaluates every second. Give a monitor a port from `take_port()`, and a run name of its own.

    The ports are targets from the start, since Prometheus takes five seconds to notice a new one.
    """

    def __init__(self, directory, version="prometheus-2", rules=SHIPPED_RULES, ports=8, more_jobs=()):
        self._more_jobs = more_jobs
        self._directory = directory
        self._ports = [free_port() for _ in range(ports)]
        with contextlib.ExitStack() as started:
            self._started = started
            self.receiver = started.enter_context(contextlib.closing(Receiver()))
            self._start_prometheus(version, rules, self._start_alertmanager())
            self._started = started.pop_all()

    def take_port(self):
        return self._ports.pop()

    def api(self, path, **parameters):
        status, text = fetch(f"{self.url}/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def pages(self, run):
        """The firing alerts of a run that reached the webhook, each with the time at which it `arrived`."""
        return [
            alert | {"arrived": post.time}
            for post in list(self.receiver.posts)
            for alert in post.body["alerts"]
            if alert["labels"].get("run") == run and alert["status"] == "firing"
        ]

    def close(self):
        self._started.close()

    def _start_alertmanager(self):
        # The shipped routes and inhibitions, without their waits, and with every receiver ours.
        config = yaml.safe_load(SHIPPED_ALERTMANAGER.read_text())
        for route in (config["route"], *config["route"]["routes"]):
            route.update(group_wait="0s", group_interval="1s")
        hook = [{"url": self.receiver.url}]
        config["receivers"] = [{"name": one["name"], "webhook_configs": hook} for one in config["receivers"]]
        flags = [f"--storage.path={self._directory}/alertmanager", "--cluster.listen-address="]
        return self._launch(tool("alertmanager", "alertmanager"), "alertmanager", config, flags)

    def _start_prometheus(self, version, rules, alertmanager):
        targets = [f"127.0.0.1:{port}" for port in self._ports]
        config = {
            "global": dict.fromkeys(("scrape_interval", "scrape_timeout", "evaluation_interval"), "1s"),
            "rule_files": [str(rules)],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            "scrape_configs": [
                {"job_name": "any-name", "static_configs": [{"targets": targets}]},
                *self._more_jobs,
            ],
        }
        flags = [f"--storage.tsdb.path={self._directory}/prometheus"]
        self.url = "http://" + self._launch(tool(version, "prometheus"), "prometheus", config, flags)
        wait_for(lambda: len(self.query('up{job="any-name"}')) == len(targets), what="the first scrapes")
        wait_for(lambda: self.api("alertmanagers")["activeAlertmanagers"], what="Alertmanager's discovery")

    def _launch(self, program, name, config, flags):
        address = f"127.0.0.1:{free_port()}"
        config_file = self._directory / f"{name}.yml"
        config_file.write_text(yaml.safe_dump(config))
        command = [program, f"--config.file={config_file}", f"--web.listen-address={address}", *flags]
        log_file = self._directory / f"{name}.log"
        started = running(command, log_file, lambda: answers(f"http://{address}/-/ready"))
        setattr(self, name, self._started.enter_context(started))
        return address
