"""The worker's side of the run store: it takes over from the last attempt, and cuts batches."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from gradlens_otel import catalog
from gradlens_otel._version import __version__
from gradlens_otel.catalog import Metric
from gradlens_otel.config import Settings, changed_settings
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.diagnosis.verdict import RankStatus
from gradlens_otel.guard import Health
from gradlens_otel.history.store.batch import Attempt, Batch, Past
from gradlens_otel.history.store.batch_files import SHARE
from gradlens_otel.history.store.place import share_of
from gradlens_otel.history.store.samples import samples_of
from gradlens_otel.history.store.store_thread import StoreThread
from gradlens_otel.history.store.tables import middle
from gradlens_otel.notes import RESUME_FROM, Plan
from gradlens_otel.records import Checkpoint, Identity, Incident, Sample, Series
from gradlens_otel.torch_access.model.layout import Layout
from gradlens_otel.torch_access.model.outline import modules_of, shape_of
from gradlens_otel.worker.consumer import Consumer
from gradlens_otel.worker.inbox import emptied
from gradlens_otel.worker.series.attempts import attempt_series
from gradlens_otel.worker.series.time_use import TimeUse
from gradlens_otel.worker.storing.lost_time import LostTime
from gradlens_otel.worker.storing.recorder import MOST_METRICS, PendingRows
from gradlens_otel.worker.storing.recordings import Recordings
from gradlens_otel.worker.storing.retracing import Retracing, bad_steps

BATCH_SECONDS = 2.5  # with the worker's interval and the write, well within the 5 s that a kill may lose
_IDLE_SECONDS = 3.6  # a run that makes no step still says that it is alive
_HEARTBEAT = 4.0  # that, and the worker's interval
_BASELINE_SECONDS = 60.0  # the longest between two saves of the detectors' state


class StoreFeeder(Consumer):
    """Without a store, it still keeps the recordings for `explain()`, and counts goodput."""

    def __init__(
        self,
        detection: Detection,
        time_use: TimeUse,
        layout: Layout,
        settings: Settings,
        identity: Identity,
        health: Health,
        has_epochs: Callable[[], bool],
    ) -> None:
        self.retracing, self._has_epochs = Retracing(health.guard("origin")), has_epochs
        self._files: dict[str, bytes] = {}
        self.recordings = Recordings()
        self.store_thread: StoreThread | None = None
        self._detection, self._time_use = detection, time_use
        # With no checkpoint to give, `run` starts afresh on purpose.
        afresh = 0 if RESUME_FROM in os.environ or (plan := Plan.given()) is None else plan.restarts
        self._restarted = identity.attempt > afresh
        self._guard = health.guard("store", background=True) if settings.store else health.guard("pipeline")
        now, shape = time.time(), shape_of(layout) if settings.store else ""
        self._attempt = replace(Attempt.of(identity, __version__, now, shape), heartbeat=_HEARTBEAT)
        self._settings = {"torch": str(torch.__version__)} | changed_settings(settings)
        self._lost = LostTime(detection)
        self._told_of_attempts = False
        self._began = time.monotonic()
        self._earlier_seconds = 0.0  # from the start of the run to the start of this process
        self._recorder: PendingRows | None = None
        if settings.store:
            limit = share_of(settings.store_megabytes * 1e6, identity.rank, identity.world_size)
            apart = SHARE * limit * settings.save_batches
            self.store_thread = StoreThread(
                settings.directory, limit - apart, self._attempt, modules_of(layout), self._guard
            )
            self.store_thread.room_for_batches = apart
            self._recorder = PendingRows(with_layers=identity.rank == 0)
        self._step: int | None = None
        self._changed: dict[int, Incident] = {}
        self._cut = self._saved = float("-inf")
        self._news = False
        self._state = "running"

    @property
    def begun(self) -> bool:
        return self._attempt.first_step is not None

    def is_ready_for(self, step: int) -> bool:
        """False if a run that begins at `step` may resume a stored one that is still being read."""
        return (
            self.store_thread is None
            or not (step > 1 or self._restarted)
            or self.store_thread.opened.is_set()
        )

    def earlier_checkpoints(self, patience: float) -> list[Checkpoint]:
        """Those of the stored run that this one would resume. Any thread may ask."""
        if (past := self._past(patience)) is None:
            return []
        # The weights of a finished run are where a new training begins.
        finished = past.attempt.state == "finished" and not past.attempt.restart_cause
        return [one for one in past.checkpoints if not (finished and one.holds == "weights")]

    def bad_steps(self, first: int | None) -> Collection[int] | None:
        """Those that were not finite in the run that this one resumes. None until that is read. For any thread."""
        if not (self._restarted or RESUME_FROM in os.environ or (first or 0) > 1):
            return ()
        if self.store_thread is not None and not self.store_thread.opened.is_set():
            return None
        return () if (past := self._past(0)) is None else set(bad_steps(past))

    def add_file(self, name: str, content: bytes) -> None:
        if self.store_thread is not None and len(content) <= self.store_thread.room_for_batches:
            self._files[name] = content
        else:
            self._guard.status.say_once(
                "large", "a batch is not saved, since store_megabytes leaves no room."
            )

    def begin(self, step: int) -> None:
        self._cut = float("-inf")  # a kill may come soon, and the store must know what this attempt resumes
        self._attempt = replace(self._attempt, first_step=step)
        if self._recorder is not None:
            self._recorder.renumber(step)
        if (past := self._past(0)) is None:
            return
        counts_on = step > max(1, past.first_step)
        if counts_on or self._restarted:
            try:
                self._resume(past, step, counts_on)
            except Exception as error:
                self._guard.count(ValueError(f"the stored baselines are damaged, and start again: {error!r}"))

    def add(self, samples: Sequence[Sample]) -> None:
        samples = [
            one
            if one.parameters or one.gradient_norm is None  # or else it is one shard's, and not the model's
            else replace(one, gradient_norm=None, gradients=None, gradient_cosine=None)
            for one in samples
        ]
        steps = [one for one in samples if one.custom is None or not one.is_metrics_only]
        self._step, self._news = steps[-1].step if steps else self._step, True
        self.recordings.add(steps)
        self._lost.add(steps)
        for setup in filter(None, (one.setup for one in steps)):
            self._settings.update(setup.settings)
        if self._recorder is not None:
            self._recorder.add(samples)

    def tick(self, now: float) -> None:
        self._lost.tick()

    def take_attempts(self) -> list[Attempt]:
        """The earlier ones and this one, once: when the store has been read, and the first step is known."""
        if (
            self._told_of_attempts
            or not self.begun
            or self.store_thread is None
            or not self.store_thread.opened.is_set()
        ):
            return []
        self._told_of_attempts = True
        return [*self.store_thread.earlier, self._attempt]

    def mark(self, tags: dict[str, object]) -> None:
        if self._recorder is not None:
            self._recorder.mark(tags)

    def note(self, incident: Incident, news: bool, own_loss: bool | None) -> None:
        if news and incident.severity != "info":
            self.recordings.begin(incident, own_loss)
        elif (facts := self.recordings.facts.get(incident.number)) and incident.resolved_step is not None:
            latest = self.recordings.latest()
            facts.setdefault("loss_at_end", middle(latest.column("loss")[-20:]))
            facts.setdefault("step_seconds_at_end", middle(latest.column("step_seconds")[-20:]))
        if self.store_thread is not None:
            self._changed[incident.number] = incident

    def add_facts(self, incident: Incident, **facts: Any) -> None:
        self.recordings.facts.setdefault(incident.number, {}).update(facts)
        self.note(incident, False, None)

    def flush_if_due(self, now: float, rank_status: RankStatus) -> None:
        urgent = self._changed or self._detection.checkpoints.changed or rank_status.state != self._state
        if now - self._cut >= (0.5 if urgent else BATCH_SECONDS if self._news else _IDLE_SECONDS):
            self.flush(now, rank_status)

    def flush(self, now: float, rank_status: RankStatus, final: bool = False) -> None:
        recorder, detection = self._recorder, self._detection
        if recorder is None or self.store_thread is None:
            return
        if final:
            recorder.end_stretch()
        progress: dict[str, Any] = {"last_step": self._step, "redone_steps": detection.history.redone}
        progress |= {
            "doubt": rank_status.unknown_reason,
            "state": rank_status.state,
            "lost_seconds": dict(self._lost.seconds),
            "part_seconds": self._time_use.seconds(now),
            "time_facts": self._time_use.facts()._asdict(),
        }
        progress |= {
            "training": detection.training,
            "annealed": detection.task.annealed,
            "objective": detection.objective,
            "objective_value": detection.task.objective and detection.task.objective.latest,
            "settings": dict(self._settings),
            "stall_limit": detection.stall_limit,
            "batch_digests": dict(self.retracing.digests),
            "epochs": self.retracing.epochs or self._has_epochs(),
            "notes": dict(self.retracing.notes),
        }
        if rank_status.failure is not None:
            progress |= {"error_type": rank_status.failure.type, "error_message": rank_status.failure.message}
        self._state = rank_status.state
        attempt = replace(self._attempt, updated=time.time(), goodput=self.goodput(now), **progress)
        batch = Batch(attempt, recorder.take_tables(), marks=recorder.take_marks())
        if recorder.too_many_metrics:
            self._guard.status.say_once(
                "metrics", f"only the first {MOST_METRICS} names in metrics= are stored."
            )
        incidents = self._changed | {
            incident.number: incident for incident in detection.incident_tracker.open_incidents()
        }
        facts = self.recordings.facts
        batch.incidents = {
            number: (one, {**facts.get(number, {}), **detection.incident_tracker.facts_of(one)})
            for number, one in incidents.items()
        }
        batch.files, self._files = self._files, {}
        batch.recordings = self.recordings.take_changed()
        batch.checkpoints = {
            checkpoint.time: checkpoint for checkpoint in emptied(detection.checkpoints.changed)
        }
        due = now - self._saved >= min(_BASELINE_SECONDS, (now - self._began) / 2)
        if self.begun and (final or batch.checkpoints or (due and self._news)):
            batch.baselines, self._saved = detection.state(with_incidents=False), now
        self._changed, self._cut, self._news = {}, now, False
        self.store_thread.submit(batch)

    def goodput(self, now: float) -> float | None:
        """The share of the time since the run first started that went into steps that still count."""
        wall = self._earlier_seconds + now - self._began
        return min(1.0, self._detection.history.seconds / wall) if self.begun and wall > 0 else None

    def series(self, now: float) -> dict[Metric, Series]:
        checkpoints = self._detection.checkpoints
        values: dict[Metric, float | None] = {catalog.GOODPUT: self.goodput(now)}
        values[catalog.REDONE_STEPS] = self._detection.history.redone
        if (healthy := checkpoints.last_healthy()) is not None:
            values[catalog.CHECKPOINT_STEP] = healthy.step
        if checkpoints.gaps:
            values[catalog.CHECKPOINT_INTERVAL] = max(checkpoints.gaps)
            values[catalog.CHECKPOINT_AGE] = now - checkpoints.since
        values[catalog.FIRST_STEP] = self._attempt.first_step
        series: dict[Metric, Series] = {
            metric: {(): value} for metric, value in values.items() if value is not None
        }
        if self.store_thread is not None and self.begun and not self._attempt.rank:
            series[catalog.EARLIER_ATTEMPT] = attempt_series(
                [*self.store_thread.earlier[-10:], self._attempt]
            )
        return series | {catalog.LOST_TIME: {(reason,): lost for reason, lost in self._lost.seconds.items()}}

    def _past(self, patience: float) -> Past | None:
        store = self.store_thread
        past = store.past if store is not None and store.opened.wait(patience) else None
        return past if past is not None and past.attempt.shape == self._attempt.shape else None

    def _resume(self, past: Past, step: int, counts_on: bool) -> None:
        incident_tracker = past.baselines["ledger"] | {
            "incidents": [vars(one) for one in past.incidents[-1000:]]
        }
        incident_tracker["facts"] = past.facts
        incident_tracker["count"] = max(
            [incident_tracker["count"], *(incident.number for incident in past.incidents)]
        )
        redone = self._detection.resume(
            past.baselines | {"ledger": incident_tracker},
            step,
            counts_on,
            samples_of(past.later),
            past.attempt.last_step or 0,
        )
        self.retracing.resume(past, step)
        earlier = {one.number: one for one in (self.store_thread.earlier if self.store_thread else ())}
        self._lost.resume(past.attempt, earlier.get(past.attempt.continues or 0), time.time(), redone)
        self._attempt = replace(self._attempt, continues=past.attempt.number, counts_on=counts_on)
        self._earlier_seconds = max(0.0, self._attempt.started - past.started)
