"""Keeps trouble that the parent will mend from the outputs, so that a run which is saved wakes nobody."""

import time
from dataclasses import replace

from gradlens_otel.catalog import BLOW_UPS, INCIDENT_ACTIVE, Kind
from gradlens_otel.notes import Plan
from gradlens_otel.records import Change, Incident, Snapshot, Update

HOLD_SECONDS = 600.0  # after which trouble that has brought no restart alerts as usual
_KINDS: dict[str, tuple[Kind, ...]] = {"crash": ("crash_loop",), "stall": ("stall",), "blowup": BLOW_UPS}


class HeldIncidents:
    def __init__(self, plan: Plan) -> None:
        self._kinds = {kind for trouble in plan.restart_on for kind in _KINDS[trouble]}
        self._restarted = plan.restarts > 0
        self._held: dict[int, tuple[Change, float]] = {}
        self._released: set[int] = set()
        self._sent: dict[int, Kind] = {}
        self._open: dict[int, tuple[Incident, float]] = {}

    def open(self) -> list[tuple[Incident, float]]:
        """Those that the parent should know of, held or not, each with its age in seconds."""
        return [(incident, time.monotonic() - since) for incident, since in list(self._open.values())]

    @property
    def holds_any(self) -> bool:
        return bool(self._held)

    def release(self, number: int) -> None:
        """It will bring no restart, so it alerts with the next update."""
        self._released.add(number)

    def passed(self, update: Update) -> Update:
        changes = [one for one in update.changes if not self._holds(one)]
        for number, (change, since) in list(self._held.items()):
            due = number in self._released or time.monotonic() - since > HOLD_SECONDS
            if due and self._held.pop(number, None) is not None:
                self._sent[number] = change.incident.kind
                changes.append(change)
        return update._replace(changes=changes)

    def shown(self, snapshot: Snapshot) -> Snapshot:
        """To the alert rules, a held incident is `info`. The verdict stays what it is."""
        quiet = self._kinds - set(self._sent.values())
        if not quiet or INCIDENT_ACTIVE not in snapshot.series:
            return snapshot
        active = dict(snapshot.series[INCIDENT_ACTIVE])
        for kind in quiet:
            if active.get((kind, "critical")):
                active |= {(kind, "critical"): 0, (kind, "info"): 1}
        return replace(snapshot, series={**snapshot.series, INCIDENT_ACTIVE: active})

    def _holds(self, change: Change) -> bool:
        incident, number = change.incident, change.incident.number
        if incident.kind not in self._kinds or incident.severity == "info":
            return False
        if incident.resolved_step is None:
            self._held[number] = (change, time.monotonic())
            self._open[number] = (incident, time.monotonic())
            return True
        ours = self._open.pop(number, None) is not None
        self._held.pop(number, None)
        # One of an earlier process was held too, if that had the same parent.
        return self._sent.pop(number, None) is None and (ours or self._restarted)
