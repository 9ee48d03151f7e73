"""Decides when an open incident is one for which the parent should end the job."""

from typing import Any

from gradlens_otel.catalog import BLOW_UPS
from gradlens_otel.catalog.parts import CHECKPOINT
from gradlens_otel.loop.tracker import StepTracker
from gradlens_otel.records import Incident
from gradlens_otel.supervised.held import HeldIncidents
from gradlens_otel.torch_access.loops import Place, has_left_loops, places_of
from gradlens_otel.worker.live_detection import LiveDetection
from gradlens_otel.worker.worker import Worker

# A blow-up gets so many steps or seconds to recover, unless the weights are not finite.
_STEPS_OF_NAN, _STEPS_OF_A_RISE, _SECONDS = 20, 200, 300.0


class Troubles:
    def __init__(
        self, held: HeldIncidents, tracker: StepTracker, worker: Worker, live: LiveDetection
    ) -> None:
        self._held, self._tracker, self._worker, self._live = held, tracker, worker, live
        self._in_loop: list[Place] = []
        self._seen: tuple[int, list[Place]] = (0, [])  # a step, and where the thread was after it

    def follow_loop(self) -> None:
        """Where the training thread was between two steps, it was in its loop."""
        if self._tracker.step > self._seen[0]:
            places = places_of(self._tracker.hook.thread)
            self._in_loop, self._seen = self._seen[1], (self._tracker.step, places)

    def first(self, out_of_time: bool) -> list[Any] | None:
        """As a note has it. With `out_of_time`, a blow-up gets no more steps to recover."""
        for incident, age in self._held.open():
            summary = self._live.detection.incident_tracker.facts_of(incident).get("summary", "")
            if incident.kind == "stall" and self._is_after_training():
                self._held.release(
                    incident.number
                )  # it may be at other work, which a restart would only repeat
            elif incident.kind == "stall":
                return ["stall", incident.step, summary]
            elif incident.kind in BLOW_UPS and self._is_lost(incident, out_of_time or age > _SECONDS):
                return ["blowup", incident.step, summary]
        return None

    def _is_after_training(self) -> bool:
        saving = self._tracker.phases.position.phase == CHECKPOINT
        return not saving and has_left_loops(self._in_loop, places_of(self._tracker.hook.thread))

    def _is_lost(self, incident: Incident, out_of_time: bool) -> bool:
        live, steps = self._live, _STEPS_OF_NAN if incident.kind == "nonfinite" else _STEPS_OF_A_RISE
        if live.weights_are_ruined:
            return True
        if not out_of_time and self._tracker.step <= incident.step + steps:
            return False
        told = self._worker.read(lambda: live.explainer.of_incident(incident, ended=False))
        return told is not None and told.outlook == "rollback"
