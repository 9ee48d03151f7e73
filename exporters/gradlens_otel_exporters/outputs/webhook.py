"""Posts incidents to a Slack-compatible or generic JSON address, for users with no Prometheus."""

import base64
import html
import queue
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from dataclasses import asdict
from urllib.parse import unquote, urlsplit

from gradlens_otel import catalog
from gradlens_otel._version import __version__
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Incident, Snapshot, Verdict
from gradlens_otel_exporters.encoding import to_json

RETRY_AFTER_SECONDS = (1.0, 4.0, 15.0)
TIMEOUT_SECONDS = 10.0
CLOSING_RETRY_SECONDS = 0.3
MAX_WAITING = 100


class DeliveryError(Exception):
    """An incident was not delivered. The text never holds the address, which is a secret."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_args: object, **_kwargs: object) -> None:
        """urllib would follow with a GET and no body, and that would pass for a delivery."""


def payload(incident: Incident, verdict: Verdict, identity: Identity) -> dict[str, object]:
    """Slack shows `text` and ignores the rest, which is for programs."""
    if incident.resolved_step is None:
        layer = f", layer {incident.layer}" if incident.layer else ""
        text = (
            f"[{incident.severity}] {incident.kind} in {_where(identity)}{layer}, from step {incident.step}."
        )
        return _post_of(f"{text} {incident.message}", "firing", verdict, identity) | asdict(incident)
    text = f"[resolved] {incident.kind} in {_where(identity)} ended at step {incident.resolved_step}."
    rest = "" if verdict.level == "recovered" else f" The run's verdict is {verdict.level}: {verdict}"
    return _post_of(f"{text} {incident.message}{rest}", "resolved", verdict, identity) | asdict(incident)


def last_payload(snapshot: Snapshot, identity: Identity) -> dict[str, object]:
    """Of a bad end. It has an incident's fields too, so that a receiver of those can read it."""
    verdict, step = snapshot.verdict, int(snapshot.series.get(catalog.STEP, {}).get((), 0))
    ending = asdict(Incident("stall", "critical", step, step, str(verdict))) | {"kind": "run_ended"}
    text = f"[critical] {_where(identity)} has ended. {verdict}"
    return _post_of(text, "firing", verdict, identity) | ending


def _where(identity: Identity) -> str:
    return f"run {identity.run}" + (f", rank {identity.rank}" if identity.world_size > 1 else "")


def _post_of(text: str, status: str, verdict: Verdict, identity: Identity) -> dict[str, object]:
    return {
        "text": html.escape(text, quote=False),  # to Slack, <...> is markup
        "status": status,
        "verdict": asdict(verdict),
        "run": identity.run,
        "rank": identity.rank,
        "host": identity.host,
    }


class Webhook:
    """Delivers in order, on its own thread."""

    def __init__(
        self, url: str, identity: Identity, guard: Guard, retry_after: Sequence[float] = RETRY_AFTER_SECONDS
    ) -> None:
        self._url = url.strip()
        self._identity = identity
        self._guard = guard
        self._retry_after = retry_after
        self._waiting: queue.SimpleQueue[dict[str, object] | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._abandoned = False
        self._thread = threading.Thread(target=self._run, name="gradlens-webhook", daemon=True)
        self._thread.start()

    def announce(self, incident: Incident, verdict: Verdict) -> None:
        if incident.severity == "info":
            return
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(payload(incident, verdict, self._identity))
        else:
            self._guard.count(DeliveryError(f"{MAX_WAITING} incidents are already waiting"))

    def announce_end(self, snapshot: Snapshot) -> None:
        if snapshot.verdict.level == "critical":
            self._waiting.put(last_payload(snapshot, self._identity))

    def end(self) -> None:
        """Give what is waiting a last, short chance: the fault that ends a run matters most."""
        self._closing.set()
        self._waiting.put(None)

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._abandoned = True
            self._guard.count(DeliveryError("the run ended before the address answered"))

    def _run(self) -> None:
        while (post := self._waiting.get()) is not None and not self._abandoned:
            self._guard(self._deliver, post)

    def _deliver(self, post: dict[str, object]) -> None:
        body = to_json(post)
        for pause in (*self._retry_after, None):
            try:
                self._post(body)
            except urllib.error.HTTPError as error:
                error.close()
                cause, passing = f"HTTP status {error.code}", error.code >= 500 or error.code in (408, 429)
            except Exception as error:  # its own text may quote the address
                reason = getattr(error, "reason", error)
                cause = getattr(reason, "strerror", None) or type(reason).__name__
                passing = not isinstance(error, ValueError)  # a malformed address, or a bad certificate
            else:
                self._guard.available()
                return
            if pause is None or not passing or self._abandoned:
                break
            if self._closing.wait(pause):
                time.sleep(min(pause, CLOSING_RETRY_SECONDS))
        self._guard.count(DeliveryError(f"{post['kind']} was not delivered: {cause}"))
        self._guard.reason = "errors"  # until a delivery works; the next incident is tried all the same

    def _post(self, body: bytes) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": f"gradlens-otel/{__version__}"}
        parts = urlsplit(self._url)
        credentials, _, host = parts.netloc.rpartition("@")
        if credentials:
            headers["Authorization"] = "Basic " + base64.b64encode(unquote(credentials).encode()).decode()
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
