"""Posts incidents to a Slack-compatible or generic JSON address, for users with no Prometheus."""

import html
import threading
import time
from dataclasses import asdict

from gradlens_otel import catalog
from gradlens_otel.records import Change, Identity, Incident, Update, Verdict
from gradlens_otel_exporters.encoding import to_json
from gradlens_otel_exporters.outputs.base import Context, Output
from gradlens_otel_exporters.outputs.posting import post_json
from gradlens_otel_exporters.outputs.speaker import Post, Speaker
from gradlens_otel_exporters.outputs.threads import joined, started

RETRY_AFTER_SECONDS = (1.0, 4.0, 10.0)  # and the last from then on
CLOSING_RETRY_SECONDS, CLOSING_TRIES = 0.3, 4
MAX_WAITING = 100


class DeliveryError(Exception):
    """An incident was not delivered. The text never holds the address, which is a secret."""


def payload(change: Change, identity: Identity) -> Post:
    """Slack shows `text` and ignores the rest, which is for programs."""
    incident, verdict, cause = change.incident, change.verdict, change.cause
    if incident.resolved_step is None:
        layer = f", layer {incident.layer}" if incident.layer else ""
        text = (
            f"[{incident.severity}] {incident.kind} in {_where(identity)}{layer}, from step {incident.step}."
        )
        text += f" {incident.message}" + (f" Likely cause: {cause[1]}" if cause else "")
        return _post_of(text, "firing", verdict, identity) | asdict(incident) | {"cause": cause and cause[0]}
    text = f"[resolved] {incident.kind} in {_where(identity)} {change.ending}."
    rest = "" if verdict.level == "recovered" else f" The run's verdict is {verdict.level}: {verdict}"
    return _post_of(f"{text} {incident.message}{rest}", "resolved", verdict, identity) | asdict(incident)


def last_payload(verdict: Verdict, step: int, identity: Identity) -> Post:
    """Of a bad end. It has an incident's fields too, so that a receiver of those can read it."""
    ending = asdict(Incident("run_ended", "critical", step, step, str(verdict)))
    text = f"[critical] {_where(identity)} has ended. {verdict}"
    return _post_of(text, "firing", verdict, identity) | ending


def restart_payload(
    restart: Incident, cause: str, lost_steps: int, verdict: Verdict, identity: Identity
) -> Post:
    """It is over as soon as it is posted, and so wakes nobody."""
    post = _post_of(f"[info] {_where(identity)}: {restart.message}", "resolved", verdict, identity)
    return post | asdict(restart) | {"cause": cause, "lost_steps": lost_steps}


def deliver(address: str, post: Post) -> str | None:
    """For a process that has nothing else to post. Gives the cause, if a few tries have failed."""
    for pause in (*RETRY_AFTER_SECONDS[:2], 0):
        if (failure := post_json(address, to_json(post))) is None or not failure.may_pass:
            break
        time.sleep(pause)
    return None if failure is None else failure.cause


def _where(identity: Identity) -> str:
    return f"run {identity.run}" + (f", rank {identity.rank}" if identity.world_size > 1 else "")


def _post_of(text: str, status: str, verdict: Verdict, identity: Identity) -> Post:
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
    """Delivers in order, on its own thread, and outwaits an outage of any length."""

    def __init__(self, context: Context) -> None:
        self._context, self._guard = context, context.guard
        self._waiting: list[Post] = []  # but for the one that is being tried
        self._changed = threading.Condition()
        self._tried = 0  # the highest number of an incident
        self._closing = self._abandoned = False
        self._speaker = Speaker(context, self._queue) if context.identity.world_size > 1 else None
        self._offer = self._queue if self._speaker is None else self._speaker.offer
        self._thread = started(self._guard, self._run)

    def publish(self, update: Update) -> None:
        for change in (one for one in update.changes if one.incident.severity != "info"):
            self._offer(payload(change, self._context.identity))

    def end(self) -> None:
        snapshot = self._context.snapshot()
        if snapshot.verdict.level == "critical" and not snapshot.left_to_parent:
            step = int(snapshot.series.get(catalog.STEP, {}).get((), 0))
            self._offer(last_payload(snapshot.verdict, step, self._context.identity))
        if self._speaker is not None:
            self._speaker.end()

    def close(self, deadline: float) -> None:
        """Give what is waiting a last, short chance: the fault that ends a run matters most."""
        if self._speaker is not None:
            self._speaker.close(deadline)
        with self._changed:
            self._closing = True
            self._changed.notify()
        if not joined(self._thread, deadline):
            self._abandoned = True
            self._guard.count(DeliveryError("the run ended before the address answered"))

    def _queue(self, post: Post) -> None:
        with self._changed:
            self._waiting.append(post)
            if full := len(self._waiting) > MAX_WAITING:
                self._waiting.remove(min(self._waiting, key=self._weight))
            self._changed.notify()
        if full:
            self._guard.count(DeliveryError(f"{MAX_WAITING} posts are already waiting"))

    def _weight(self, post: Post) -> tuple[bool, bool]:
        """The last word on an incident counts for more than earlier ones, and most if it is open or known."""
        last = post is next(one for one in reversed(self._waiting) if one["number"] == post["number"])
        told = post["number"] <= self._tried  # so its beginning is out, and its end is owed
        return last, told or post["status"] == "firing"

    def _run(self) -> None:
        while not self._abandoned:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                if not self._waiting:
                    return
                post = self._waiting.pop(0)
                self._tried = max(self._tried, post["number"])
            self._guard(self._deliver, post)

    def _deliver(self, post: Post) -> None:
        pauses, last_tries = iter(RETRY_AFTER_SECONDS), CLOSING_TRIES
        while (failure := post_json(str(self._context.settings.webhook), to_json(post))) is not None:
            self._guard.count(DeliveryError(f"{post['kind']} was not delivered: {failure.cause}"))
            self._guard.status.unavailable("errors")  # until a delivery works
            last_tries -= self._closing
            if not failure.may_pass or not last_tries or self._abandoned:
                return
            with self._changed:
                hurried = self._changed.wait_for(lambda: self._closing, next(pauses, RETRY_AFTER_SECONDS[-1]))
                if failure.status == 500 and not hurried and self._let_others_pass(post):
                    return
            time.sleep(CLOSING_RETRY_SECONDS * hurried)
        self._guard.status.available()

    def _let_others_pass(self, post: Post) -> bool:
        """A receiver may fail on this post alone, and for good."""
        if all(one["number"] == post["number"] for one in self._waiting):
            return False
        self._waiting = sorted([post, *self._waiting], key=lambda one: one["number"] == post["number"])
        return True
