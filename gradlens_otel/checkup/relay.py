"""Takes Alertmanager's notifications, prints them and sends them on.

Alertmanager would show the addresses in its status and its log, tell nobody of a refusal, and call an alert
resolved that has only expired.
"""

import hmac
import html
import json
import time
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from gradlens_otel import catalog
from gradlens_otel.rules.promql import select
from gradlens_otel_exporters.encoding import to_json
from gradlens_otel_exporters.outputs.posting import post_json

TEST_ALERT = "GradlensTest"
TERMINAL, SLACK, WEBHOOK = "terminal", "Slack", "webhook"


class Relay(ThreadingHTTPServer):
    """Each receiver has a path, so that Alertmanager tries each again by itself. `holds` asks Prometheus."""

    def __init__(
        self,
        addresses: Mapping[str, str],
        authorization: str,
        holds: Callable[[str], bool],
        say: Callable[[str], object],
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Taker)
        self.urls = [f"http://127.0.0.1:{self.server_port}/{name}" for name in (TERMINAL, *addresses)]
        self.authorization = authorization
        self._addresses, self._holds, self._say = addresses, holds, say
        self._refusals: dict[str, str] = {}

    def pass_on(self, receiver: str, notification: dict[str, Any]) -> int:
        """The status for Alertmanager, which tries again at once after 5xx, and in a minute after 4xx."""
        given = notification["alerts"]
        alerts = [one for one in given if one["status"] == "firing" or self._holds(recovery(one["labels"]))]
        if receiver == TERMINAL or not alerts:
            for alert in alerts:
                state = alert["labels"].get("severity") if alert["status"] == "firing" else "resolved"
                text = alert["annotations"].get("description", "")
                self._print(f"[{state}] {alert['labels']['alertname']}: {text}")
            return 200
        notification = notification | {"alerts": alerts}
        body = to_json(_for_slack(notification) if receiver == SLACK else notification)
        failure = post_json(self._addresses[receiver], body)
        who = receiver if receiver == SLACK else "The webhook"
        names = ", ".join(sorted({one["labels"]["alertname"] for one in alerts}))
        if failure is None:
            if self._refusals.pop(receiver, None) or names == TEST_ALERT:
                self._print(f"{who} took {names}.")
            return 200
        refusal = f"[not delivered] {who} did not take {names}: {failure.cause}. Check its address."
        if self._refusals.get(receiver) != refusal:
            self._refusals[receiver] = refusal
            self._print(refusal)
        return 503 if failure.may_pass else 400

    def _print(self, line: str) -> None:
        self._say(time.strftime("%H:%M:%S ") + "".join(one if one.isprintable() else " " for one in line))


def recovery(labels: Mapping[str, str]) -> str:
    """A query that has a result only if what an alert was about is seen now, and is in no grave trouble."""

    def same(*names: str) -> str:
        return ",".join(f"{name}={json.dumps(labels.get(name, ''), ensure_ascii=False)}" for name in names)

    if "run" not in labels:
        return f"{select('up', same('job', 'instance'))} == 1"
    run = same("run", "namespace", "job")
    running = select(catalog.RUN_STATE, run, 'state="running"')
    critical = select(catalog.RUN_VERDICT, run, 'verdict="critical"')
    return f"{running} == 1 unless on () {critical} == 1"


def _for_slack(notification: Mapping[str, Any]) -> object:
    status, alerts = notification["status"], notification["alerts"]
    title = f"[{status}] {notification['groupLabels'].get('run') or alerts[0]['labels']['alertname']}"
    lines = []
    for alert in alerts:
        notes = alert["annotations"]
        lines.append(f"*{alert['labels']['alertname']}* ({alert['status']}): {notes.get('description', '')}")
        links = {"Dashboard": "dashboard_url", "Runbook": "runbook_url"}
        lines += (f"{name}: {notes[key]}" for name, key in links.items() if key in notes)
    fields = {"title": title, "fallback": title, "text": "\n".join(lines)}
    shown = {name: html.escape(text, quote=False) for name, text in fields.items()}  # <...> is markup
    colour = "danger" if status == "firing" else "good"
    return {"attachments": [shown | {"color": colour, "mrkdwn_in": ["text"]}]}


class _Taker(BaseHTTPRequestHandler):
    server: Relay

    def do_POST(self) -> None:
        status, given = 401, self.headers.get("Authorization", "")
        if hmac.compare_digest(given.encode(), self.server.authorization.encode()):
            notification = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = self.server.pass_on(self.path.lstrip("/"), notification)
        self.send_response_only(status)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
