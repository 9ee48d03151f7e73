"""From a run's samples, live or from a log, to its incidents."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from gradlens_otel.catalog import BLOW_UPS, KINDS, RISES, TRAININGS, IncidentKind, Training
from gradlens_otel.checkpoints.health import Checkpoints
from gradlens_otel.detectors.awaiting_recovery import IncidentsAwaitingRecovery
from gradlens_otel.detectors.baselines.excursion import Excursion
from gradlens_otel.detectors.baselines.freeze import Freeze
from gradlens_otel.detectors.baselines.loss_history import LossHistory
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.recovery import Recovery
from gradlens_otel.detectors.baselines.series import LAG
from gradlens_otel.detectors.detector_set import DetectorSet
from gradlens_otel.detectors.finding import USUAL_TIME_LIMIT
from gradlens_otel.detectors.incident_tracker import IncidentTracker
from gradlens_otel.detectors.kinds.stall import DECLARED_FACTOR
from gradlens_otel.detectors.settings import thresholds
from gradlens_otel.detectors.task import Task, TaskSettings
from gradlens_otel.guard import Health
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.records import Activity, Checkpoint, FileState, Incident, Origin, Sample, total_of

_UNEASY_STEPS = 50  # after an unusual one


class Detection:
    """Each method that takes news gives the incidents that it opened, escalated or resolved. One thread uses it."""

    def __init__(
        self,
        overrides: Mapping[str, Any] = MappingProxyType({}),
        *,
        task_settings: TaskSettings | None = None,
        stall_after: float | None = None,
        health: Health | None = None,
        now: float = 0.0,
    ) -> None:
        self.task = Task(task_settings or TaskSettings())
        self.detectors = DetectorSet(thresholds(overrides, stall_after), self.training, health)
        if self.task.objective or self.task.limits:  # which may name any figure
            self.detectors.wake_all()
        self.incident_tracker = IncidentTracker(now)
        self.history = LossHistory()
        self._past = Baselines(self.task)
        self._freeze = Freeze(self._past)
        self._awaiting = IncidentsAwaitingRecovery()
        self._step = 0
        self._last = Sample(0)
        self._measured = False
        self._unusual = -math.inf  # the last step that was
        self._last_unknown_reason: str | None = None

    @property
    def training(self) -> Training:
        return self.task.training

    @property
    def objective(self) -> str | None:
        return None if self.task.objective is None else self.task.objective.name

    @property
    def stall_limit(self) -> float:
        """Seconds that an undeclared gap may last."""
        return min((one.time_limit for one in self.detectors if one.on_the_clock), default=USUAL_TIME_LIMIT)

    @property
    def longest_silence(self) -> float | None:
        """Seconds after which any gap is a stall. None if stalls are not looked for."""
        return DECLARED_FACTOR * self.stall_limit if any(one.on_the_clock for one in self.detectors) else None

    @property
    def checkpoints(self) -> Checkpoints:
        return self.incident_tracker.checkpoints

    @property
    def unknown_reason(self) -> str | None:
        """Why the absence of incidents proves nothing at this moment."""
        if failing := self.detectors.failing:
            return f"The detector {failing[0]} is failing."
        if not self._measured:
            return "Neither a loss nor a gradient has been seen."
        if self._past.leap is not None:
            step, before, after = self._past.leap
            leap = f"from {before:.3g} to {after:.3g} at step {step:,}"
            return f"The learning rate leapt {leap}, and too few steps have tried the weights since."
        if onsets := [one.onset for one in self._rises() if one.gross and one.length > 1]:
            return f"The loss or the gradients have been far above usual since step {min(onsets):,}."
        if doubt := self._doubt():
            return doubt
        if waiting := self._awaiting.waiting:
            return f"The steps since the restart do not yet show that incident {waiting[0].number} is over."
        return self._last_unknown_reason

    @property
    def weights_in_doubt(self) -> bool:
        """Whether the last step's weights are no safe place to come back to."""
        harmed = self.incident_tracker.harmed_since is not None or self._awaiting.harmed
        return bool(harmed or self._past.leap or self.rising_since() is not None or self._doubt())

    @property
    def is_uneasy(self) -> bool:
        """Whether each step's gradient is worth reading."""
        return (
            bool(self.incident_tracker.open or self._rises())
            or 0 <= self._step - self._unusual < _UNEASY_STEPS
        )

    def incidents(self) -> list[Incident]:
        return self.incident_tracker.incidents()

    def rising_since(self) -> int | None:
        """The onset of a rise that has not yet lasted long enough to be an incident, but is no lone, mild value."""
        rises = self._rises()
        return min(one.onset for one in rises) if sum(one.length + one.gross for one in rises) > 1 else None

    def observe(self, sample: Sample) -> Sequence[Incident]:
        with np.errstate(all="ignore"):  # a ruined run's figures overflow, and that is no error of ours
            return self.observe_quietly(sample)

    def observe_quietly(self, sample: Sample) -> Sequence[Incident]:
        """The same, for a caller that has silenced numpy for a whole batch."""
        if sample.actions and all(one.saves for one in sample.actions):
            sample = self._without_what_was_undone(sample)
        elif sample.loss is None and sample.losses:
            sample = replace(sample, loss=total_of(sample.losses))
        if sample.custom is None or not sample.is_metrics_only:
            if self.history.step is not None and sample.step < self.history.step:
                self._rewind(sample.step)
            self.history.add(sample)
            self._last, self._step = sample, sample.step
        elif sample.step > self._step:
            self._step = sample.step
        if self.task.observe(sample):  # what was found under the other kind of training no longer stands
            self.detectors.renew(
                self.training, lambda kind: kind.name in RISES or kind.trainings != TRAININGS
            )
        past, detectors, incident_tracker = self._past, self.detectors, self.incident_tracker
        past.read(sample)
        self._measured = self._measured or sample.loss is not None or sample.gradient_norm is not None
        if (suspect := past.suspect_since(sample.step)) is not None:
            self.checkpoints.note_unusual(suspect, sample.step, LAG)
        if suspect is not None or sample.gradients_kept:
            self._unusual = sample.step
        detectors.step(sample, past)
        if past.outdated:
            self._start_again(_shares_baselines)
            past = self._past
        changes: Sequence[Incident] = ()
        if not detectors.findings and not incident_tracker.open:
            past.learn()
        else:
            if self._freeze.observe(sample, self.history, detectors.findings, incident_tracker.paged):
                self._start_again(_shares_baselines)
            changes = self._update()
        if self._awaiting.waiting:
            return [*self._awaiting.observe(sample, incident_tracker.open), *changes]
        return changes

    def tick(self, now: float, activity: Activity) -> Sequence[Incident]:
        changed = self.detectors.tick(lambda one: one.on_tick(now, activity, self._step))
        return self._update() if changed else ()

    def checkpoint(
        self,
        step: int,
        path: str,
        time: float,
        now: float = 0.0,
        sound: bool = True,
        file: FileState = "unchecked",
    ) -> None:
        """`time` is on the wall clock, and `now` on the monotonic one."""
        last = self._last
        finite = math.isfinite((last.loss or 0) + (last.gradient_norm or 0)) and not last.nonfinite_weights
        healthy = sound and finite and not self.weights_in_doubt
        self.checkpoints.add(Checkpoint(step, path, healthy, time, file), now)
        self.history.cut()

    def weights_not_finite(self, origin: Origin) -> Sequence[Incident]:
        """The weights or the running statistics that the last step left were found not to be finite."""
        self.checkpoints.spoil(self._step)
        self.detectors.ask(lambda one: one.on_bad_weights(origin, self._step, self._past))
        return self._update()

    def rebaseline(self) -> Sequence[Incident]:
        """A planned change: open incidents end, and baselines start again."""
        waiting, self._awaiting = self._awaiting.waiting, IncidentsAwaitingRecovery()
        if self.task.objective is not None:
            self.task.objective.restart()
        self._start_again()
        return [*waiting, *self._update()]

    def end(self) -> Sequence[Incident]:
        """The run has made its last step, so what is in doubt now stays so."""
        if (onset := self.rising_since()) is not None:
            self._last_unknown_reason = (
                f"It ended while the loss or the gradients were far above usual, from step {onset:,}."
            )
            self.checkpoints.spoil(onset - 1)
        elif {one.highest_rate for one in self.history.buckets} == {0}:
            self._last_unknown_reason = "The learning rate was never above 0."
        self.detectors.ask(lambda one: one.on_end(self._step, self._past))
        return self._update()

    def resume(
        self, state: Mapping[str, Any], step: int, known: bool, later: Iterable[Sample] = (), last: int = 0
    ) -> float:
        """Carry on from another process's `state()`, after which that one made the steps `later`.

        The coming sample is `step`. That is the run's own count if `known`, and else a count that began again.
        Incidents that were open come out of `observe` as resolved, once the steps show that they are over.
        Gives the seconds that went into steps which no longer count. A killed process may not have stored its `last`.
        """
        self.restore(state)
        for sample in later:
            self.history.add(sample)
        self.history.cut()
        near, seconds = self.history.near(step), self.history.seconds
        numbers = [one["number"] for one in state["ledger"]["incidents"] if one["resolved_step"] is None]
        numbers += state.get("probation", ())  # older stores have none
        waiting = [one for one in self.incidents() if one.number in numbers and one.severity != "info"]
        # From a checkpoint that was saved in the midst of trouble, the trouble must be found again.
        harmed = [one.step for one in waiting if one.kind in BLOW_UPS and one.step < step]
        recovery = Recovery(self._past, self.history, min(harmed)) if harmed else None
        self._awaiting = IncidentsAwaitingRecovery(waiting, recovery)
        if not known or (near and near[0].loss > self._past.losses.high and not harmed):
            self._start_again()  # what was usual at the end is not usual back here
        blown_up = any(one.kind in BLOW_UPS for one in waiting)
        self.detectors.ask(lambda one: one.on_resume(self.history, step, known, blown_up))
        if known:
            self.history.redone += max(0, last - max(self.history.step or 0, step - 1))
            self._rewind(step)
        else:
            if self.checkpoints.saved:  # it can have come back to the last one at best
                self.history.rewind(self.checkpoints.saved[-1].step + 1)
            self.history.count_again()
            self.checkpoints.saved.clear()
        return seconds - self.history.seconds

    def restarted(self, attempts: Sequence[Attempt], by_launcher: bool) -> Sequence[Incident]:
        """The run's attempts, of which the last is this one and has made a step."""
        self.detectors.ask(lambda one: one.on_restart(attempts, by_launcher))
        return self._update()

    def state(self, *, with_incidents: bool = True) -> dict[str, Any]:
        """Baselines and incidents, as plain JSON. Step time and memory belong to a process, and stay out."""
        return {name: value for one in self.detectors for name, value in one.state().items()} | {
            "step": self._step,
            "baselines": self._past.state(),
            "ledger": self.incident_tracker.state(with_incidents),
            "trail": self.history.state(),
            "purpose": self.task.state(),
            "probation": [one.number for one in self._awaiting.waiting],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from `state()`. If that is damaged, this raises and changes nothing."""
        past, history = Baselines(self.task), LossHistory()
        incident_tracker = IncidentTracker(self.checkpoints.since)
        step = int(state["step"])
        past.restore(state["baselines"])
        incident_tracker.restore(state["ledger"], step)
        history.restore(state["trail"])
        self.task.restore(state.get("purpose", {}))
        self._start_again()
        self.detectors.ask(lambda one: one.restore(state))
        self._past, self._freeze, self._step = past, Freeze(past), step
        self.incident_tracker, self.history = incident_tracker, history

    def _without_what_was_undone(self, sample: Sample) -> Sample:
        for onset in (one.onset for one in sample.actions if one.onset is not None):
            self.checkpoints.spoil(onset)
            self._past.forget(LAG)
            self._past.leap = None
            self.detectors.renew(self.training, _judges_single_steps)
        return Sample(sample.step, step_seconds=sample.step_seconds, time=sample.time, actions=sample.actions)

    def _doubt(self) -> str | None:
        return next((one.doubt for one in self.detectors if one.doubt), None)

    def _rises(self) -> list[Excursion]:
        return [one.high for one in self.detectors if one.high is not None and one.high.length]

    def _rewind(self, step: int) -> None:
        self.history.rewind(step)
        self.checkpoints.rewind(step)
        if (objective := self.task.objective) is not None and objective.best_step >= step:
            objective.restart()

    def _start_again(self, chosen: Callable[[IncidentKind], bool] = lambda kind: True) -> None:
        self._past = Baselines(self.task)
        self._freeze = Freeze(self._past)
        self.detectors.renew(self.training, chosen)

    def _update(self) -> Sequence[Incident]:
        detectors = self.detectors
        changed = self.incident_tracker.update(detectors.findings, self._step)
        detectors.findings = {kind: one for kind, one in detectors.findings.items() if KINDS[kind].severities}
        return changed


def _judges_single_steps(kind: IncidentKind) -> bool:
    return kind.name in BLOW_UPS or not (kind.severities or kind.own_past)


def _shares_baselines(kind: IncidentKind) -> bool:
    return not kind.own_past
