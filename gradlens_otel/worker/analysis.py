"""What is done with each step once its figures are on the host. One thread at a time uses it."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric, State
from gradlens_otel.collectors.collection import Collection
from gradlens_otel.collectors.engines.waits import collectives_entered
from gradlens_otel.collectors.hooks.internals import has_peers
from gradlens_otel.collectors.step import Step
from gradlens_otel.collectors.system.memory import Memory, Readings, read_memory
from gradlens_otel.collectors.system.nvml import Gpus
from gradlens_otel.config import Settings
from gradlens_otel.detectors.judge import Judge
from gradlens_otel.diagnosis.explanation import Explanations
from gradlens_otel.diagnosis.verdict import Course, verdict_of
from gradlens_otel.guard import Health
from gradlens_otel.records import (
    NO_VERDICT,
    Change,
    Checkpoint,
    Failure,
    Identity,
    Incident,
    Layers,
    Origin,
    Sample,
    Series,
    Verdict,
)
from gradlens_otel.worker.checkpoint_files import CheckpointFiles
from gradlens_otel.worker.explainer import Explainer
from gradlens_otel.worker.figures import Figures, Interpreter
from gradlens_otel.worker.gradient import Gradient
from gradlens_otel.worker.series.efficiency import Efficiency
from gradlens_otel.worker.series.history import History
from gradlens_otel.worker.series.incidents import IncidentSeries
from gradlens_otel.worker.series.layers import LayerFigures
from gradlens_otel.worker.series.progress import MOST_CUSTOM, Progress, Totals
from gradlens_otel.worker.series.suspects import Suspects
from gradlens_otel.worker.storing.archive import Archive

WAIT_FOR_PAST = 2.0  # seconds for which a resumed run's first steps wait for the stored baselines
WAIT_FOR_FILES = 0.3  # seconds, for a look at the checkpoints before one is named
_JUDGING = ("monitor", "throughput", "gradients", "pipeline", "detectors")  # parts that a verdict rests on


class Analysis:
    """It only computes. What must leave the process waits in `changes` and `durations`."""

    def __init__(
        self, collection: Collection, settings: Settings, identity: Identity, health: Health
    ) -> None:
        self.judge = Judge(settings.detectors, stall_after=settings.stall_after, health=health)
        self.archive = Archive(self.judge, collection.layout, settings, identity, health)
        self.files = CheckpointFiles(identity.world_size, health.guard("pipeline", background=True))
        self.state: State = "running"
        self.failure: Failure | None = None
        self.held: list[tuple[Step, Gradient | None]] = []
        self.explainer = Explainer(self.judge, self.archive, collection, identity.rank)
        self.statistics: dict[str, Layers] | None = None  # the latest deep ones
        self.history = History()
        self.totals = Totals()
        self.layers = LayerFigures(settings.activations_every)
        self.changes: deque[Change] = deque(maxlen=1000)
        self.for_callbacks: deque[Incident] | None = None
        self.samples: deque[Sample] = deque(maxlen=4096)
        self._collection, self._identity, self._health = collection, identity, health
        self._step: int | None = None
        self._advised_by: list[Checkpoint] = []
        self._interpreter = Interpreter(health)
        self._progress = Progress()
        self._efficiency = Efficiency(collection, settings, health)
        self._gpus = Gpus(health)
        self._suspects = Suspects() if identity.world_size > 1 else None
        self._collectives: int | None = None
        self._incidents = IncidentSeries()
        self._guard = health.guard("pipeline", background=True)
        self._judge_guard = health.guard("detectors", background=True)
        self._memory_guard = health.guard("memory", background=True)
        self._sampling_guard = health.guard("sampling")
        self._memory: Memory | None = None
        self._memory_read = float("-inf")
        self._readings = Readings()

    def add(self, step: Step, gradient: Gradient | None) -> None:
        if self.held or (step.logged and not self.archive.begun):
            self.held.append((step, gradient))
            self.release()
        else:
            self._add(step, gradient)

    def release(self, at_once: bool = False) -> None:
        """The first logged step tells whether the run resumes. If it does, the past must be there first."""
        first = self.held[0][0]
        if (
            at_once
            or self.archive.is_ready_for(first.number)
            or time.monotonic() - first.time > WAIT_FOR_PAST
        ):
            held, self.held = self.held, []
            self._guard(self.archive.begin, first.number)
            self.files.follow_stamped(self.judge.checkpoints.saved)
            for step, gradient in held:
                self._add(step, gradient)

    def _add(self, step: Step, gradient: Gradient | None) -> None:
        if step.rebaseline:
            self.rebaseline()
            return
        if step.is_word:
            if step.tags is not None:
                self.archive.mark(step.tags)
            else:
                self._judge_guard(self._judge_weights, step)
            return
        self._step = step.number
        figures = self._guard(self._record, step, gradient)
        if figures is None:  # the last figures must not pass for this step's
            self._progress.forget()
            self.layers.forget()
        elif changes := self._judge_guard(self.judge.observe, figures.sample):
            self._note(changes)

    def tick(self, now: float) -> None:
        self._guard(self._gpus.poll, self._collection.devices, now)
        if now - self._memory_read >= 0.1:
            self._memory, self._memory_read = self._memory_guard(read_memory, self._collection.devices), now
            self._readings.add(now, self._memory)
        self._note(self._judge_guard(self._check_liveness, now) or ())
        self.explainer.tick()
        self._guard(self.follow_files)
        if has_peers():
            self._guard(self._collection.waits.look, self._collection.thread, now)
            self._collectives = self._guard(collectives_entered)
        if self._progress.too_many_custom:
            self._guard.say_once("custom", f"only the first {MOST_CUSTOM} names in metrics= are exported.")

    def rebaseline(self) -> None:
        self._note(self._judge_guard(self.judge.rebaseline) or ())

    def follow_files(self, afresh: bool = False) -> None:
        """Take in what has become of the checkpoints' files."""
        if afresh:
            self.files.refresh(WAIT_FOR_FILES)
        checkpoints = self.judge.checkpoints
        checkpoints.follow_files(self.files.found)
        if checkpoints.saved != self._advised_by:
            self._advised_by = list(checkpoints.saved)
            for incident in self.judge.advise_again():
                self._incidents.reword(incident)
                self.archive.note(incident, False, None)

    def incidents(self) -> list[Incident]:
        incidents = self.judge.incidents()
        if any(one.checkpoint_path for one in incidents):
            self._guard(self.follow_files, afresh=True)
            return self.judge.incidents()
        return incidents

    def explain(self) -> Explanations:
        self.incidents()
        return Explanations(self.explainer.of_incidents(ended=self.state != "running"), self.verdict())

    def course(self) -> Course:
        failing = [one.name for one in self._health.guards if one.name in _JUDGING and one.reason == "errors"]
        doubt = f"The monitor's part {failing[0]} is failing." if failing else self.judge.doubt
        who, saved = (self._identity.rank, self._identity.host), self.judge.checkpoints.saved
        return Course(self.state, self._step, *who, self.failure, doubt, saved)

    def verdict(self) -> Verdict:
        return verdict_of(self.course(), self.judge.incidents())

    def redacted(self, incidents: Sequence[Incident], verdict: Verdict) -> dict[str, str]:
        twins = {one.message: self.judge.facts(one)["redacted"] for one in incidents}
        return twins | {verdict.detail: verdict_of(self.course(), incidents, paths=False).detail}

    def stats(self, step: int) -> dict[str, Any]:
        stats = self.history.stats(step) | {"dead_units": self.layers.dead_units()}
        if self.statistics is not None:
            stats["statistics"] = {name: layers.as_dict() for name, layers in self.statistics.items()}
        return stats

    def series(self, now: float, with_layers: bool) -> dict[Metric, Series]:
        series = self._progress.series(now) | self._incidents.series(now) | self.archive.series(now)
        series |= self._efficiency.series(now) | self._gpus.series(now)
        if self._memory is not None:
            series |= self._memory.series
        if (waited := self._collection.waits.seconds) is not None:
            series[catalog.RANK_WAIT] = {(): waited}
        if self._collectives is not None:
            series[catalog.RANK_COLLECTIVES] = {(): self._collectives}
        if not self._sampling_guard.enabled:
            self.layers.forget_samples()
        return series | self.layers.series(self._collection.layout.names.measured) if with_layers else series

    def _record(self, step: Step, gradient: Gradient | None) -> Figures:
        figures = self._interpreter.read(step, gradient)
        sample = figures.sample
        self.totals.add(figures)
        self._progress.add(figures)
        self._efficiency.add(step, figures)
        self.layers.add(figures)
        if figures.logged:
            self.history.add(figures, self.layers.relu_zeros)
        if self._suspects is not None:
            self._suspects.add(sample)
        self.samples.append(sample)
        sample.host_memory_bytes, sample.device_memory_bytes = self._readings.take(step.time)
        if step.weights_after is None and (sample.skipped or figures.nonfinite):
            self._collection.suspect = True
        self.archive.add(figures)
        if step.probed is not None:
            self.statistics = figures.deep or self.statistics
            self.explainer.add(step.probed, step.number)
        return figures

    def _judge_weights(self, step: Step) -> None:
        """At a checkpoint, or at the end."""
        judge, ruined = self.judge, step.soundness and step.soundness.ruined_layer()
        if step.checkpoint is not None:
            judge.checkpoint(step.number, step.checkpoint, step.wall_time, step.time, sound=not ruined)
        else:
            judge.end()
        if ruined:
            self._note(judge.weights_ruined(Origin("weight", ruined)))

    def _check_liveness(self, now: float) -> Sequence[Incident]:
        return self.judge.tick(now, self._collection.liveness.activity(now, self.judge.stall_limit))

    def _note(self, changes: Sequence[Incident]) -> None:
        if any(one.severity != "info" for one in changes):
            self._guard(self.follow_files, afresh=True)
        for incident in map(self.judge.as_it_stands, changes):
            news = self._incidents.add(incident, time.monotonic(), self._suspects)
            self.changes.append(
                Change(incident, news, NO_VERDICT if incident.severity == "info" else self.verdict())
            )
            self._guard(self.archive.note, incident, news, self._incidents.own_loss(incident))
            if news and incident.severity != "info":
                self._guard(self.explainer.investigate, incident)
            if news and self.for_callbacks is not None:
                self.for_callbacks.append(incident)
