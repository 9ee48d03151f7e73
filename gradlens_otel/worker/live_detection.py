"""A live run's detectors, its verdict, and all that follows when an incident opens or ends."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric, State
from gradlens_otel.checkpoints.file_watch import CheckpointFiles
from gradlens_otel.collectors.origin.looks import Look
from gradlens_otel.collectors.requests import LoopState, Requests
from gradlens_otel.collectors.step import Checked, Ended, Rebaseline, Revised, Saved, Step
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.diagnosis.explanation import Explanations
from gradlens_otel.diagnosis.verdict import RankStatus, verdict_of
from gradlens_otel.guard import Health
from gradlens_otel.loop.phases import PAUSED
from gradlens_otel.loop.stopwatch import TRAIN
from gradlens_otel.records import (
    NO_VERDICT,
    Activity,
    Change,
    Checkpoint,
    Failure,
    Identity,
    Incident,
    Sample,
    Series,
    Verdict,
)
from gradlens_otel.worker.consumer import Consumer
from gradlens_otel.worker.explainer import Explainer
from gradlens_otel.worker.inbox import Inbox
from gradlens_otel.worker.liveness import Liveness
from gradlens_otel.worker.series.incidents import IncidentSeries
from gradlens_otel.worker.series.suspects import Suspects
from gradlens_otel.worker.sightings import Sightings
from gradlens_otel.worker.storing.feeder import StoreFeeder

WAIT_FOR_FILES = 0.3  # seconds, for a look at the checkpoints before one is named
_JUDGING = ("monitor", "throughput", "gradients", "pipeline", "detectors")  # parts that a verdict rests on


class LiveDetection(Consumer):
    def __init__(
        self,
        detection: Detection,
        feeder: StoreFeeder,
        inbox: Inbox,
        liveness: Liveness,
        loop: Callable[[], LoopState],
        requests: Requests,
        identity: Identity,
        health: Health,
    ) -> None:
        self.detection = detection
        self.explainer = Explainer(detection, feeder, loop, requests, identity.rank)
        self.state: State = "running"
        self.failure: Failure | None = None
        self.unclear_end: str | None = None  # why the program's end may have been a failure
        self._inbox = inbox
        self.changes: deque[Change] = deque(maxlen=1000)
        self._feeder, self._liveness, self._loop, self._requests = feeder, liveness, loop, requests
        self._identity, self._health = identity, health
        self._guard = health.guard("pipeline", background=True)
        self._detectors_guard = health.guard("detectors", background=True)
        self.files = CheckpointFiles(identity.rank, identity.world_size, self._guard)
        self._step: int | None = None
        self._last: Sample | None = None
        self._loop_ended = self._ruined = False
        self._advised_by: list[Checkpoint] = []
        self._suspects = Suspects() if identity.world_size > 1 else None
        self._incidents = IncidentSeries()
        self._sightings = Sightings(detection, feeder, identity)

    @property
    def last_step_time(self) -> float:
        return (self._last and self._last.time) or 0.0

    @property
    def weights_are_ruined(self) -> bool:
        return self._ruined or (self._last is not None and self._last.nonfinite_weights)

    def observe(self, samples: Sequence[Sample]) -> tuple[int, Sequence[Incident]]:
        """Judge samples until one changes an incident. Gives how many that took, and the changes."""
        self._look_back()
        for count, sample in enumerate(samples, 1):
            if changes := self._detectors_guard(self.detection.observe_quietly, sample):
                return count, changes
        return len(samples), ()

    def add(self, samples: Sequence[Sample]) -> None:
        self._last = next((one for one in reversed(samples) if not one.is_metrics_only), self._last)
        self._step = self._last.step if self._last else None
        self._requests.every_gradient = self.detection.is_uneasy
        self.explainer.add(samples)
        if self._suspects is not None:
            self._suspects.add(samples)

    def take_looks(self, looks: Sequence[Look]) -> None:
        for incident in self._guard(self._sightings.add, looks) or ():
            self._incidents.reword(incident)
            self._feeder.note(incident, False, None)
            self._guard(self._sightings.save, incident)

    def ask_for_sample(self, last: Step, samples: Sequence[Sample]) -> None:
        """On a device, the worker is the first to know of NaN."""
        if last.weights_after is None and any(one.skipped or one.nonfinite for one in samples):
            self._requests.sample = True

    def tick(self, now: float) -> None:
        if not self._loop_ended:
            self.note(self._detectors_guard(self._check_liveness, now) or ())
        self._look_back()
        for incident in self._incidents.to_explain_again(now):
            self._find_cause(incident)
        self._guard(self.follow_files)

    def series(self, now: float) -> dict[Metric, Series]:
        series, objective = self._incidents.series(now), self.detection.task.objective
        if objective is not None and objective.latest is not None:
            series[catalog.OBJECTIVE] = {(objective.name,): objective.latest}
        return series

    def obey(self, command: Rebaseline | Saved | Revised | Checked | Ended) -> None:
        if isinstance(command, Rebaseline):
            self.note(self._detectors_guard(self.detection.rebaseline) or ())
        elif isinstance(command, Revised):
            self.detection.checkpoints.revise(*command[:4])
            self._guard(self.follow_files)
        else:
            self._detectors_guard(self._judge_weights, command)

    def note(self, changes: Sequence[Incident]) -> None:
        if any(one.severity != "info" for one in changes):
            self._guard(self.follow_files, afresh=True)
        for incident in map(self.detection.incident_tracker.as_it_stands, changes):
            news, grave = (
                self._incidents.add(incident, time.monotonic(), self._suspects),
                incident.severity != "info",
            )
            self._guard(self._feeder.note, incident, news, self._incidents.own_loss(incident))
            self._guard(self._sightings.save, incident)
            cause = None
            if news and grave:
                self._guard(self.explainer.investigate, incident)
                cause = self._find_cause(incident)
            verdict = self.verdict() if grave else NO_VERDICT
            inherited = self.detection.incident_tracker.inherited(incident)
            self.changes.append(Change(incident, news, verdict, cause, inherited))
            if news and self._requests.incidents is not None:
                self._requests.incidents.append(incident)

    def follow_earlier_files(self) -> None:
        self.files.follow_stamped(self.detection.checkpoints.saved)

    def follow_files(self, afresh: bool = False) -> None:
        """Take in what has become of the checkpoints' files."""
        if afresh:
            self.files.refresh(WAIT_FOR_FILES)
        checkpoints = self.detection.checkpoints
        checkpoints.follow_files(self.files.found)
        if checkpoints.saved != self._advised_by:
            self._advised_by = list(checkpoints.saved)
            for incident in self.detection.incident_tracker.advise_again():
                self._incidents.reword(incident)
                self._feeder.note(incident, False, None)

    def incidents(self) -> list[Incident]:
        if any(one.checkpoint_path for one in self.detection.incidents()):
            self._guard(self.follow_files, afresh=True)
        return self.detection.incidents()

    def explain(self) -> Explanations:
        self.incidents()
        found = self.explainer.of_incidents(ended=self.state != "running")
        return Explanations(found, self.verdict(), notes=self._feeder.retracing.notes.values())

    def rank_status(self) -> RankStatus:
        who, saved = (self._identity.rank, self._identity.host), self.detection.checkpoints.saved
        return RankStatus(self.state, self._step, *who, self.failure, self._unknown_reason(), saved)

    def verdict(self) -> Verdict:
        return verdict_of(self.rank_status(), self.detection.incidents())

    def redacted(self, incidents: Sequence[Incident], verdict: Verdict) -> dict[str, str]:
        texts = {one.message: self.detection.incident_tracker.facts_of(one)["redacted"] for one in incidents}
        return texts | {verdict.detail: verdict_of(self.rank_status(), incidents, paths=False).detail}

    def _look_back(self) -> None:
        if attempts := self._feeder.take_attempts():
            self.note(
                self._detectors_guard(self.detection.restarted, attempts, self._identity.attempt > 0) or ()
            )

    def _find_cause(self, incident: Incident) -> tuple[str, str] | None:
        told = self._guard(self.explainer.of_incident, incident, ended=False)
        cause = None if told is None or told.cause == "unknown" else (told.cause, told.summary)
        self._incidents.set_cause(incident, cause)
        return cause

    def _unknown_reason(self) -> str | None:
        for guard in self._health.guards:
            if guard.name in _JUDGING and guard.status.reason == "errors":
                return f"The monitor's part {guard.name} is failing."
        loop = self._loop()
        if loop.position.phase == PAUSED and self._step is not None and loop.step > self._step:
            return f"The monitor is paused, and has seen no step after {self._step:,}."
        if self._inbox.dropped:
            return f"The monitor fell behind, and did not judge {self._inbox.dropped:,} of the steps."
        return self.detection.unknown_reason or self.unclear_end

    def _judge_weights(self, command: Saved | Checked | Ended) -> None:
        detection, ruined = self.detection, command.weights and command.weights.first_nonfinite()
        if isinstance(command, Saved):
            step, path, now, wall_time = command[:4]
            detection.checkpoint(step, path, wall_time, now, sound=not ruined, file="incomplete")
        elif isinstance(command, Ended):
            self._loop_ended = True
            self.take_looks(command.looks)
            if command.by_itself:  # so it hangs no more
                self.note(detection.tick(now := time.monotonic(), Activity(TRAIN, False, now)))
            self.note(detection.end())
            if unseen := detection.task.unseen():
                names = " or ".join(map(repr, unseen))
                message = f"no metric called {names} was logged, so objective or limits judged nothing by it."
                self._detectors_guard.status.say_once("unseen", message)
        self._ruined = bool(ruined)
        if ruined:
            self.note(detection.weights_not_finite(ruined))

    def _check_liveness(self, now: float) -> Sequence[Incident]:
        return self.detection.tick(now, self._liveness.activity(now, self.detection.stall_limit))
