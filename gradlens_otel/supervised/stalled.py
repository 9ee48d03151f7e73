"""Stores, posts and serves a stall from before the monitor's start, as an attempt that makes no step."""

import time
from dataclasses import replace

from gradlens_otel._version import __version__
from gradlens_otel.config import Settings
from gradlens_otel.diagnosis.verdict import RankStatus, verdict_of
from gradlens_otel.distributed.identity import identify
from gradlens_otel.distributed.store import connect
from gradlens_otel.guard import Health
from gradlens_otel.history.store.batch import Attempt, Batch
from gradlens_otel.history.store.store_thread import StoreThread
from gradlens_otel.records import Change, Facts, Incident
from gradlens_otel.stand_in import StandIn
from gradlens_otel.supervised.link import Link
from gradlens_otel.worker.series.incidents import log_incident

_HEARTBEAT = 4.0  # seconds between two writes to the store, at most


class StalledStart:
    def __init__(self, settings: Settings, link: Link, incident: Incident, facts: Facts) -> None:
        self._identity = who = replace(identify(settings.run), labels=settings.labels)
        self._note, self._facts, self._stored = link.note, facts, 0.0
        link.describe(who, settings)
        self._attempt = replace(Attempt.of(who, __version__, link.note.started), heartbeat=_HEARTBEAT)
        self._store: StoreThread | None = None
        if settings.store:
            limit, guard = settings.store_megabytes * 1e6, Health().guard("store")
            self._store = StoreThread(settings.directory, limit, self._attempt, [], guard)
            self._store.start()
        self._outputs = StandIn(link.note, who)
        self._outputs.open(replace(settings, trackers=None, linger=0), connect)
        self._tell(incident)

    def show_life(self) -> None:
        if self._store is not None and time.monotonic() - self._stored > _HEARTBEAT / 2:
            self._store.submit(Batch(replace(self._attempt, updated=time.time())))
            self._stored = time.monotonic()
            if (place := self._store.place) is not None:
                self._note.file, self._note.attempt = str(place[0]), place[1]

    def end(self, incident: Incident) -> None:
        """The monitor that follows needs the port and the store's file."""
        self._attempt = replace(self._attempt, state="stopped")
        self._tell(incident)
        self._outputs.close()
        self._note.identity, self._note.file, self._note.attempt = {}, None, None
        if self._store is not None:
            self._store.end()
            self._store.wait(_HEARTBEAT)

    def _tell(self, incident: Incident) -> None:
        news, who = incident.resolved_step is None, self._identity
        verdict = verdict_of(RankStatus("running", None, who.rank, who.host), [incident])
        redacted = {incident.message: self._facts["redacted"], verdict.detail: verdict.detail}
        self._outputs.show("running", verdict, redacted, [incident])
        self._outputs.publish(change := Change(incident, news, verdict))
        log_incident(change, who.rank)
        if self._store is not None:
            attempt = replace(self._attempt, updated=time.time())
            self._store.submit(Batch(attempt, incidents={incident.number: (incident, self._facts)}))
