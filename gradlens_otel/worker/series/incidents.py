"""The series of incidents, and the line that tells of each in the log."""

import logging
import time
from collections import Counter

from gradlens_otel import catalog
from gradlens_otel.catalog import KINDS, SEVERITIES, Metric
from gradlens_otel.guard import logger
from gradlens_otel.records import Change, Incident, Series
from gradlens_otel.worker.series.suspects import Suspects

HOLD_SECONDS = 120  # twice the slowest scrape that people use
_SECOND_LOOK = 5.0  # seconds after which the steps since the detection have added to the evidence
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "critical": logging.ERROR}


class IncidentSeries:
    def __init__(self) -> None:
        usual = [(kind.name, (*kind.severities, "info")[0]) for kind in KINDS.values()]
        self._opened: Counter[tuple[str, ...]] = Counter(dict.fromkeys(usual, 0))
        self._active: dict[tuple[str, ...], tuple[Incident, float]] = {}  # with the time at which it opened
        self._own_loss: dict[str, bool | None] = {}
        self._starts: dict[str, float] = {}
        self._causes: dict[str, tuple[str, str] | None] = {}
        self._unsettled: dict[str, tuple[Incident, float]] = {}

    def add(self, incident: Incident, now: float, suspects: Suspects | None) -> bool:
        """Take a change. True if the incident is new or has become graver, and False if it has only ended."""
        key = (incident.kind, incident.severity)
        same = [other for other, (known, _) in self._active.items() if known.number == incident.number]
        if not same and incident.resolved_step is not None and incident.severity != "info":
            return False  # an earlier process had it
        news = key not in same
        since = now if news else self._active[key][1]
        for other in same:
            del self._active[other]
        self._active[key] = (incident, since)
        self._opened[key] += news
        if not same:
            self._starts[incident.kind], self._causes[incident.kind] = time.time(), None
        if news and incident.severity != "info":
            self._unsettled[incident.kind] = (incident, now + _SECOND_LOOK)
        if news and suspects is not None:
            self._own_loss[incident.kind] = suspects.verdict(incident)
        return news

    def set_cause(self, incident: Incident, cause: tuple[str, str] | None) -> None:
        self._causes[incident.kind] = cause

    def to_explain_again(self, now: float) -> list[Incident]:
        due = [kind for kind, (_, then) in self._unsettled.items() if then <= now]
        return [self._unsettled.pop(kind)[0] for kind in due]

    def reword(self, incident: Incident) -> None:
        for key, (known, since) in self._active.items():
            if known.number == incident.number:
                self._active[key] = (incident, since)

    def own_loss(self, incident: Incident) -> bool | None:
        return self._own_loss.get(incident.kind)

    def series(self, now: float) -> dict[Metric, Series]:
        active = {
            key: incident
            for key, (incident, since) in self._active.items()
            if incident.resolved_step is None or now - since < HOLD_SECONDS
        }
        by_gravity = sorted(active.values(), key=lambda incident: SEVERITIES.index(incident.severity))
        gravest = {incident.kind: incident for incident in by_gravity}.values()
        return {
            catalog.INCIDENTS: dict(self._opened),
            catalog.INCIDENT_ACTIVE: {key: int(key in active) for key in self._opened},
            catalog.INCIDENT_INFO: {(one.kind, one.layer or "", one.message): 1 for one in gravest},
            catalog.INCIDENT_ONSET: {(one.kind,): one.step for one in gravest},
            catalog.INCIDENT_START: {
                (one.kind, one.severity, one.layer or "", str(one.step)): self._starts[one.kind]
                for one in gravest
            },
            catalog.INCIDENT_CAUSE: {
                (one.kind, *cause): 1 for one in gravest if (cause := self._causes[one.kind])
            },
            catalog.INCIDENT_OWN_LOSS: {
                (one.kind,): int(own) for one in gravest if (own := self._own_loss.get(one.kind)) is not None
            },
        }


def log_incident(change: Change, rank: int) -> None:
    incident = change.incident
    who = f"gradlens-otel, rank {rank}" if rank else "gradlens-otel"
    if change.news:
        logger.log(
            _LEVELS[incident.severity],
            "%s: %s %s: %s",
            who,
            incident.severity,
            incident.kind,
            incident.message,
        )
    else:
        level = min(_LEVELS[incident.severity], logging.WARNING)
        logger.log(level, "%s: %s %s.", who, incident.kind, change.ending)
