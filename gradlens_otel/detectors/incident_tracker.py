"""Turns findings into numbered incidents, so that one fault makes one page."""

from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from gradlens_otel.catalog import BLOW_UPS, HARMFUL, KINDS, SEVERITIES, Kind, Severity
from gradlens_otel.checkpoints.advice import is_outdated, written
from gradlens_otel.checkpoints.health import Checkpoints
from gradlens_otel.detectors.finding import Finding
from gradlens_otel.records import Checkpoint, Facts, Incident

KEPT = 1000
_OF_A_STEP = (*BLOW_UPS, "spike", "protection")  # the kinds that one step's batch can set off


class IncidentTracker:
    """The incidents of one run. Of the blow-ups, the first pages, and stays open until the last has ended."""

    def __init__(self, now: float = 0.0) -> None:
        self.open: dict[Kind, tuple[Finding, int]] = {}  # with the incident's number
        self.leader: Kind | None = None  # the blow-up that paged
        self._incidents: dict[int, Incident] = {}
        self.facts: dict[int, Facts] = {}  # what each incident's message is written from
        self._count = self._restored = 0
        self._sightings: dict[int, Facts] = {}  # of the latest steps that were looked at
        self.checkpoints = Checkpoints(now)

    @property
    def paged(self) -> dict[Kind, Finding]:
        """The blow-up that has, if one is open."""
        return {} if self.leader is None else {self.leader: self.open[self.leader][0]}

    @property
    def harmed_since(self) -> int | None:
        harmful = [found for kind, (found, _) in self.open.items() if kind in HARMFUL]
        return min((found.step for found in harmful if found.severity == "critical"), default=None)

    def update(self, findings: dict[Kind, Finding], step: int) -> list[Incident]:
        """Bring the incidents in line with all that the detectors now see, and give those that changed."""
        changed = []
        blown_up = any(kind in findings and findings[kind].severity == "critical" for kind in BLOW_UPS)
        for kind, (finding, _) in list(self.open.items()):
            if kind == self.leader and blown_up:
                continue
            if (now := findings.get(kind)) is not finding and now != finding:
                changed.append(self._resolve(kind, step))
        for kind, finding in findings.items():
            if kind in self.open:
                incident = self._incidents[self.open[kind][1]]
                if SEVERITIES.index(self._severity(kind, finding)) > SEVERITIES.index(incident.severity):
                    changed.append(self._record(kind, finding, incident.number, step))
            elif not self._is_explained(kind):
                self._count += 1
                changed.append(self._record(kind, finding, self._count, step))
                if not KINDS[kind].severities:
                    changed[-1] = self._resolve(kind, step)
        return changed

    def sighted(self, step: int, facts: Facts) -> list[Incident]:
        """Take what a step's batch and graph showed. Gives the incidents that had opened without it."""
        self._sightings.pop(step, None)
        if not facts:
            return []
        self._sightings[step] = facts
        if len(self._sightings) > KEPT:
            del self._sightings[next(iter(self._sightings))]
        recent = [one for one in islice(reversed(self._incidents.values()), 20) if not self.inherited(one)]
        waiting = [one for one in recent if one.kind in _OF_A_STEP and one.step == step]
        return [
            self._write(one, {**self.facts[one.number], **facts})
            for one in waiting
            if self.facts[one.number].keys().isdisjoint(facts.keys() - {"sighting"})
        ]

    def advise_again(self) -> list[Incident]:
        """Call when a checkpoint has changed. Gives the incidents that now send their reader elsewhere."""
        saved, changed = self.checkpoints.saved, []
        for one in self.incidents():
            stale = one.resolved_step is None or (one.checkpoint_path and is_outdated(one, saved))
            if one.severity != "info" and stale and (new := self._write(one, self.facts[one.number])) != one:
                changed.append(new)
        return changed

    def inherited(self, incident: Incident) -> bool:
        """Whether an earlier attempt opened it."""
        return incident.number <= self._restored

    def facts_of(self, incident: Incident) -> Facts:
        """Its detector's clues, and the `redacted` message. They belong with the other facts that are stored."""
        return self.facts.get(incident.number, {})

    def as_it_stands(self, incident: Incident) -> Incident:
        """The same change, with the latest advice."""
        now = self._incidents.get(incident.number) or incident
        same = now.severity == incident.severity and now.resolved_step == incident.resolved_step
        return now if same else incident

    def incidents(self) -> list[Incident]:
        """Oldest first. Beyond a thousand, old `info` ones go first."""
        for kind in self.open:
            self._refresh(kind)
        return list(self._incidents.values())

    def open_incidents(self) -> list[Incident]:
        return [self._refresh(kind) for kind in self.open]

    def state(self, with_incidents: bool) -> dict[str, Any]:
        return {
            "count": self._count,
            "incidents": [dict(vars(incident)) for incident in self.incidents()] if with_incidents else [],
            "facts": list(self.facts.items()) if with_incidents else [],
            "gaps": list(self.checkpoints.gaps),
            "checkpoints": [
                asdict(checkpoint) for checkpoint in self.checkpoints.saved if not checkpoint.lost
            ],
        }

    def restore(self, state: dict[str, Any], step: int) -> None:
        """What was open ends with the process that saw it. If the trouble lasts, it is found again."""
        self._count = self._restored = int(state["count"])
        self.checkpoints.saved.extend(Checkpoint(**fields) for fields in state["checkpoints"])
        self.checkpoints.gaps.extend(map(float, state["gaps"]))
        facts = dict(state["facts"])
        for fields in state["incidents"]:
            self.facts[fields["number"]] = facts[fields["number"]]
            ended = {"resolved_step": max(step, fields["detected_step"])}
            incident = Incident(**fields | ended if fields["resolved_step"] is None else fields)
            self._incidents[incident.number] = incident

    def _is_explained(self, kind: Kind) -> bool:
        behind_a_blow_up = self.leader is not None and KINDS[kind].nature == "learning"
        return behind_a_blow_up or any(cause in self.open for cause in KINDS[kind].explained_by)

    def _severity(self, kind: Kind, finding: Finding) -> Severity:
        follows = kind in BLOW_UPS and self.leader not in (None, kind) and not finding.fatal
        return "info" if follows else finding.severity

    def _record(self, kind: Kind, finding: Finding, number: int, step: int) -> Incident:
        severity = self._severity(kind, finding)
        if severity == "critical" and kind in BLOW_UPS:
            self.leader = self.leader or kind
        self.open[kind] = (finding, number)
        if severity == "critical" and kind in HARMFUL:
            spoil = self.checkpoints.spoil_before_blow_up if kind in BLOW_UPS else self.checkpoints.spoil
            spoil(finding.step)
        incident = Incident(kind, severity, finding.step, step, "", finding.layer, number=number)
        self._write(incident, self._facts(kind, finding))
        if len(self._incidents) > KEPT:
            ended = [old for old in self._incidents.values() if old.resolved_step is not None]
            oldest = next((old for old in ended if old.severity == "info"), ended[0])
            del self._incidents[oldest.number], self.facts[oldest.number]
        return self._refresh(kind)

    def _facts(self, kind: Kind, finding: Finding) -> Facts:
        """A spike's worst step may come after its first."""
        steps = (
            (finding.step, finding.peak_step) if kind == "spike" else (finding.step,) * (kind in _OF_A_STEP)
        )
        seen = next(filter(None, (self._sightings.get(step or 0) for step in steps)), {})
        return {**finding.facts, **seen}

    def _write(self, incident: Incident, facts: Facts) -> Incident:
        number = incident.number
        self._incidents[number], self.facts[number] = written(incident, facts, self.checkpoints.saved)
        return self._incidents[number]

    def _refresh(self, kind: Kind, resolved_step: int | None = None) -> Incident:
        finding, number = self.open[kind]
        incident = self._incidents[number]
        if self.facts[number]["summary"] != finding.summary:
            incident = self._write(replace(incident, layer=finding.layer), self._facts(kind, finding))
        self._incidents[number] = replace(
            incident, peak=finding.peak, peak_step=finding.peak_step, resolved_step=resolved_step
        )
        return self._incidents[number]

    def _resolve(self, kind: Kind, step: int) -> Incident:
        incident = self._refresh(kind, step)
        del self.open[kind]
        if kind == self.leader:
            self.leader = None
        return incident
