"""Explains a live run's incidents, and has the training thread gather evidence for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradlens_otel.catalog import KINDS
from gradlens_otel.collectors.requests import LoopState, Requests
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.diagnosis.explanation import PENDING, Explanation, Explanations, explain, explain_layer
from gradlens_otel.diagnosis.sighted import MOST_MINOR, is_worth_telling
from gradlens_otel.history.store.tables import StepTable
from gradlens_otel.records import Incident, Sample
from gradlens_otel.worker.storing.feeder import StoreFeeder


class Explainer:
    def __init__(
        self,
        detection: Detection,
        feeder: StoreFeeder,
        loop: Callable[[], LoopState],
        requests: Requests,
        rank: int,
    ) -> None:
        self._detection, self._feeder, self._loop = detection, feeder, loop
        self._requests, self._rank = requests, rank
        self._blames: dict[str, dict[str, Any]] = {}  # the latest of each layer
        self._waiting: dict[int, str] = {}  # incidents, with the layer whose blame they lack

    def investigate(self, incident: Incident) -> None:
        """Call when an incident above info opens."""
        self._requests.sample = True
        if KINDS[incident.kind].near_zero and incident.layer is not None and self._requests.may_probe:
            self._waiting[incident.number] = incident.layer
            self._requests.probes.append(incident.layer)

    def add(self, samples: Sequence[Sample]) -> None:
        if not (found := {blame["layer"]: blame for sample in samples for blame in sample.blames}):
            return
        self._blames |= found
        for incident in self._detection.incidents():
            if self._waiting.get(incident.number) in found:
                self._feeder.add_facts(incident, blame=found[self._waiting.pop(incident.number)])

    def of_incidents(self, ended: bool) -> Explanations:
        latest = self._feeder.recordings.latest()
        incidents, facts_of = self._detection.incidents(), self._detection.incident_tracker.facts_of
        grave = (self.of_incident(one, ended, latest) for one in incidents if one.severity != "info")
        minor = [one for one in incidents if is_worth_telling(one, facts_of(one))][-MOST_MINOR:]
        brief = (explain(Evidence(one, facts_of(one), {}, rank=self._rank), self._folder()) for one in minor)
        return Explanations([*filter(None, grave), *brief])

    def of_incident(
        self, incident: Incident, ended: bool, latest: StepTable | None = None
    ) -> Explanation | None:
        """None if an earlier process had it, so that only the store has its evidence."""
        recordings = self._feeder.recordings
        if not (facts := recordings.facts.get(incident.number)):
            return None
        facts = {**facts, **self._detection.incident_tracker.facts_of(incident)}
        recording = recordings.get(incident.number)
        latest = recordings.latest() if latest is None else latest
        told = explain(Evidence(incident, facts, recording, latest, self._rank, ended=ended), self._folder())
        if incident.number in self._waiting and self._loop().active:
            return replace(told, evidence=(*told.evidence, PENDING))
        return told

    def _folder(self) -> Path | None:
        store = self._feeder.store_thread
        return None if store is None or store.place is None else store.place[0].parent

    def of_layer(self, layer: str) -> Explanations:
        self._requests.probes.append(layer)
        return Explanations([explain_layer(layer, self._blames.get(layer))])
