"""Posts incidents to a Slack-compatible or generic JSON address, for users with no Prometheus."""

import base64
import html
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.util import Url, parse_url

from gradlens_otel import catalog
from gradlens_otel._version import __version__
from gradlens_otel.records import Identity, Incident, Snapshot, Update, Verdict
from gradlens_otel_exporters.encoding import to_json
from gradlens_otel_exporters.outputs.base import Context, Output
from gradlens_otel_exporters.outputs.threads import held_back, joined, started

RETRY_AFTER_SECONDS = (1.0, 4.0, 15.0)
TIMEOUT_SECONDS = 10.0
CLOSING_RETRY_SECONDS = 0.3
MAX_WAITING = 100

_PASSING = {408, 429, *range(500, 600)}
# What these log holds the address.
_LOGGERS = [
    f"urllib3.{name}" for name in ("connection", "connectionpool", "poolmanager", "response", "util.retry")
]


class DeliveryError(Exception):
    """An incident was not delivered. The text never holds the address, which is a secret."""


def payload(
    incident: Incident, verdict: Verdict, identity: Identity, cause: tuple[str, str] | None = None
) -> dict[str, object]:
    """Slack shows `text` and ignores the rest, which is for programs."""
    if incident.resolved_step is None:
        layer = f", layer {incident.layer}" if incident.layer else ""
        text = (
            f"[{incident.severity}] {incident.kind} in {_where(identity)}{layer}, from step {incident.step}."
        )
        text += f" {incident.message}" + (f" Likely cause: {cause[1]}" if cause else "")
        return _post_of(text, "firing", verdict, identity) | asdict(incident) | {"cause": cause and cause[0]}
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
        "cause": None,
        "verdict": asdict(verdict),
        "run": identity.run,
        "rank": identity.rank,
        "host": identity.host,
        "labels": identity.labels,
    }


class Webhook(Output):
    """Delivers in order, on its own thread."""

    def __init__(self, context: Context) -> None:
        self._context, self._guard = context, context.guard
        self._waiting: queue.SimpleQueue[dict[str, object] | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._abandoned = False
        self._thread = started(self._guard, self._run)

    def publish(self, update: Update) -> None:
        for change in (one for one in update.changes if one.incident.severity != "info"):
            if self._waiting.qsize() < MAX_WAITING:
                self._waiting.put(
                    payload(change.incident, change.verdict, self._context.identity, change.cause)
                )
            else:
                self._guard.count(DeliveryError(f"{MAX_WAITING} incidents are already waiting"))

    def end(self) -> None:
        if (snapshot := self._context.snapshot()).verdict.level == "critical":
            self._waiting.put(last_payload(snapshot, self._context.identity))

    def close(self, deadline: float) -> None:
        """Give what is waiting a last, short chance: the fault that ends a run matters most."""
        self._closing.set()
        self._waiting.put(None)
        if not joined(self._thread, deadline):
            self._abandoned = True
            self._guard.count(DeliveryError("the run ended before the address answered"))

    def _run(self) -> None:
        with held_back(_LOGGERS):
            while (post := self._waiting.get()) is not None and not self._abandoned:
                self._guard(self._deliver, post)

    def _deliver(self, post: dict[str, object]) -> None:
        try:
            status = _post(str(self._context.settings.webhook), to_json(post), self._pause)
            cause = None if 200 <= status < 300 else f"HTTP status {status}"
        except Exception as error:  # its own text may quote the address
            reason = getattr(error, "reason", error)
            cause = getattr(reason.__context__, "strerror", None) or type(reason).__name__
        if cause is None:
            self._guard.available()
        else:
            self._guard.count(DeliveryError(f"{post['kind']} was not delivered: {cause}"))
            self._guard.reason = "errors"  # until a delivery works; the next incident is tried all the same

    def _pause(self, seconds: float) -> None:
        if self._closing.wait(seconds):
            time.sleep(min(seconds, CLOSING_RETRY_SECONDS))
        if self._abandoned:
            raise TimeoutError


def _post(address: str, body: bytes, pause: Callable[[float], None]) -> int:
    """The last status. The connection is closed, so that there is none for a forked worker to inherit."""

    class Retry(urllib3.Retry):
        def sleep(self, response: object = None) -> None:
            pause(RETRY_AFTER_SECONDS[len(self.history) - 1])

    retries = Retry(
        len(RETRY_AFTER_SECONDS), allowed_methods=["POST"], status_forcelist=_PASSING, raise_on_status=False
    )
    url, headers = _split(address.strip(), "Authorization")
    headers |= {"Content-Type": "application/json", "User-Agent": f"gradlens-otel/{__version__}"}
    pool = urllib3.PoolManager(retries=retries, timeout=TIMEOUT_SECONDS)
    if (name := getproxies().get(str(url.scheme))) and not proxy_bypass(str(url.netloc)):
        proxy, login = _split(name if "://" in name else f"http://{name}", "Proxy-Authorization")
        pool = urllib3.ProxyManager(proxy.url, proxy_headers=login, retries=retries, timeout=TIMEOUT_SECONDS)
    with pool:
        answer = pool.urlopen(
            "POST", url.url, redirect=False, body=body, headers=headers, preload_content=False
        )
        answer.close()
    return answer.status


def _split(address: str, header: str) -> tuple[Url, dict[str, str]]:
    """The address without its user and password, and those as a header."""
    url = parse_url(address)
    credentials = base64.b64encode(unquote(url.auth or "").encode()).decode()
    return url._replace(auth=None), {header: f"Basic {credentials}"} if credentials else {}
