"""Explains a live run's incidents, and has the training thread gather evidence for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gradlens_otel.catalog import KINDS
from gradlens_otel.collectors.requests import LoopState, Requests
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.diagnosis.explanation import PENDING, Explanation, Explanations, explain, explain_layer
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
        grave = (one for one in self._detection.incidents() if one.severity != "info")
        return Explanations(filter(None, (self.of_incident(one, ended, latest) for one in grave)))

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
        told = explain(Evidence(incident, facts, recording, latest, self._rank, ended=ended))
        if incident.number in self._waiting and self._loop().active:
            return replace(told, evidence=(*told.evidence, PENDING))
        return told

    def of_layer(self, layer: str) -> Explanations:
        self._requests.probes.append(layer)
        return Explanations([explain_layer(layer, self._blames.get(layer))])
