"""Sends a run's end, or its restart, to the webhook and the scrapers."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from gradlens_otel.catalog import STATES, State
from gradlens_otel.diagnosis.stored import incidents_of, peers_of, stored_verdict
from gradlens_otel.diagnosis.verdict import RankStatus, verdict_of
from gradlens_otel.failures import is_cut_off
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.schema import StoreError
from gradlens_otel.records import Incident, Verdict
from gradlens_otel.supervisor.endings import Ending
from gradlens_otel.supervisor.forked import say

_FIRST_SCRAPE = 22.0  # seconds in which a pod is discovered and scraped, with the shipped configuration


def verdict_after(ranks: Sequence[Ending]) -> tuple[Verdict, str, Reader | None]:
    """Of one run, with its detail without paths. Without a store, it is from the endings alone."""
    first = ranks[0]
    if first.file is not None:
        with suppress(StoreError):
            seen = incidents_of(reader := Reader(first.file, first.attempt), peers := peers_of(reader))
            verdict = stored_verdict(reader, peers, seen, checkpoint=True)
            if verdict.level == "critical" or first.failure is None:
                return verdict, stored_verdict(reader, peers, seen, paths=False).detail, reader
    statuses = [
        RankStatus(one.state, one.step or None, one.identity.rank, one.identity.host, one.failure)
        for one in ranks
    ]
    verdict = verdict_of(statuses[0], [], statuses)
    return verdict, verdict.detail, None


def tell_restart(first: Ending, restart: Incident, cause: str, lost_steps: int, verdict: Verdict) -> None:
    if first.settings.webhook:
        from gradlens_otel_exporters.outputs.webhook import restart_payload

        _post(first, restart_payload(restart, cause, lost_steps, verdict, first.identity))


def tell_end(endings: Sequence[Ending], why_not: str | None) -> None:
    scraped = []
    for name in dict.fromkeys(one.identity.run for one in endings):
        ranks = [one for one in endings if one.identity.run == name]
        if not (why_not or any(one.is_news for one in ranks)):
            continue
        verdict, redacted, reader = verdict_after(ranks)
        if why_not and reader is None:
            verdict = replace(verdict, level="critical", detail=f"{verdict.detail} {why_not}")
        for one in ranks:
            if one.is_news and one.state in STATES and one.state != "running":
                scraped.append(threading.Thread(target=_serve, args=(one, verdict, redacted)))
                scraped[-1].start()
        if (
            verdict.level == "critical"
            and ranks[0].settings.webhook
            and (why_not or _is_ours_to_post(ranks, verdict))
        ):
            from gradlens_otel_exporters.outputs.webhook import last_payload

            _post(ranks[0], last_payload(verdict, ranks[0].step, ranks[0].identity))
    for thread in scraped:
        thread.join()


def _is_ours_to_post(ranks: Sequence[Ending], verdict: Verdict) -> bool:
    """Of many nodes, the one whose rank failed first posts. If none is known to have, rank 0's does."""
    first = ranks[0]
    if first.state in ("failed", "lost") and not is_cut_off(first.failure):
        return first.is_news
    return any(one.identity.rank == 0 for one in ranks) and (
        not verdict.failure or is_cut_off(verdict.failure)
    )


def _post(ending: Ending, post: dict[str, object]) -> None:
    from gradlens_otel_exporters.outputs.webhook import deliver

    if cause := deliver(str(ending.settings.webhook), post):
        say(f"{post['kind']} was not delivered to the webhook: {cause}.")


def _serve(ending: Ending, verdict: Verdict, redacted: str) -> None:
    """On the dead process's port, until its scrapers and its open pages have seen its end."""
    from gradlens_otel.stand_in import StandIn
    from gradlens_otel_exporters.exporters import otlp_wanted

    note, settings = ending.note, ending.settings
    if ending.state == "failed" and (settings.file_sd or "KUBERNETES_SERVICE_HOST" in os.environ):
        note.scrape_gap = note.scrape_gap or _FIRST_SCRAPE
    note.scrape_gap = note.scrape_gap or settings.linger or 0.0
    serve = bool(settings.serve and (note.scrape_gap or note.has_page))
    if serve or settings.textfile or otlp_wanted():
        stand_in = StandIn(note, ending.identity, ending.step, ending.first_step)
        stand_in.show(cast(State, ending.state), verdict, {verdict.detail: redacted})
        stand_in.open(
            replace(settings, serve=serve, file_sd=settings.file_sd if serve else None, webhook=None)
        )
        stand_in.close()
