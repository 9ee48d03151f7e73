"""Runs the detectors over a run's samples, live or from a log."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from gradlens_otel.catalog import BLOW_UPS, KINDS, RISES, TRAININGS, Kind, Training
from gradlens_otel.detectors.baselines.excursion import Excursion
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.baselines.recovery import Recovery
from gradlens_otel.detectors.baselines.series import LAG
from gradlens_otel.detectors.baselines.trail import Trail
from gradlens_otel.detectors.checkpoints import Checkpoints
from gradlens_otel.detectors.finding import Detector, Finding, Limits
from gradlens_otel.detectors.goal import Goal, Purpose
from gradlens_otel.detectors.kinds.bad_resume import BadResume
from gradlens_otel.detectors.kinds.crash_loop import CrashLoop
from gradlens_otel.detectors.kinds.stall import Stall
from gradlens_otel.detectors.ledger import Ledger
from gradlens_otel.detectors.probation import Probation
from gradlens_otel.detectors.settings import DETECTORS, thresholds
from gradlens_otel.guard import Guard, Health
from gradlens_otel.history.store.batch import Attempt, Facts
from gradlens_otel.records import Activity, Checkpoint, Incident, Origin, Sample, total_of

SETTLE = 1000  # steps after which higher gradients that do no harm, and rise no more, are the usual ones


class Judge:
    """Each method that takes news gives the incidents that it opened, escalated or resolved.

    One thread uses a judge. With `health`, a detector's errors are counted; without, they are raised.
    """

    def __init__(
        self,
        overrides: Mapping[str, Any] = MappingProxyType({}),
        *,
        goal: Goal | None = None,
        stall_after: float | None = None,
        health: Health | None = None,
    ) -> None:
        self._thresholds = thresholds(overrides)
        self.purpose = Purpose(goal or Goal())
        self._stall_on = "stall" in self._thresholds
        self._stall = Stall(**self._thresholds.pop("stall", {}))
        self._stall.fixed = stall_after
        self._stalled: Finding | None = None
        self._ticked = 0.0
        self._health = health
        self._ledger = Ledger()
        self._step = 0
        self._last = Sample(0)
        self._measured = False
        self._last_doubt: str | None = None
        self._probation = Probation()
        self.trail = Trail()
        self._detectors: dict[Kind, Detector] = {}
        self._findings: dict[Kind, Finding] = {}
        self._failing: dict[Kind, Guard] = {}
        self._start_again(tuple(self._thresholds))

    @property
    def training(self) -> Training:
        return self.purpose.training

    @property
    def objective(self) -> str | None:
        return None if self.purpose.objective is None else self.purpose.objective.name

    @property
    def stall_limit(self) -> float:
        """Seconds that an undeclared gap may last."""
        return self._stall.limit

    @property
    def stalled_for(self) -> float:
        """Seconds without progress, while that is a stall."""
        return self._stalled.peak or 0.0 if self._stalled else 0.0

    @property
    def harmed(self) -> bool:
        return self._ledger.harmed

    @property
    def checkpoints(self) -> Checkpoints:
        return self._ledger.checkpoints

    @property
    def doubt(self) -> str | None:
        """Why the absence of incidents proves nothing at this moment."""
        if failing := [kind for kind, guard in self._failing.items() if guard.reason]:
            return f"The detector {failing[0]} is failing."
        if not self._measured:
            return "Neither a loss nor a gradient has been seen."
        if self._past.leap is not None:
            step, before, after = self._past.leap
            leap = f"from {before:.3g} to {after:.3g} at step {step:,}"
            return f"The learning rate leapt {leap}, and too few steps have tried the weights since."
        if onsets := [one.onset for one in self._rises() if one.gross and one.length > 1]:
            return f"The loss or the gradients have been far above usual since step {min(onsets):,}."
        if waiting := self._probation.waiting:
            return f"The steps since the restart do not yet show that incident {waiting[0].number} is over."
        return self._last_doubt

    @property
    def limits(self) -> Limits:
        """Above these, the next step may count toward a page. What creeps up, or is open already, sets none."""
        with np.errstate(all="ignore"):
            each = [one.limits(self._past) for one in self._detectors.values()]
        losses, norms, layers = zip(Limits(), *each, strict=True)
        return Limits(min(losses), min(norms), max(layers, key=lambda one: len(one.names)))

    def checkpoint(self, step: int, path: str, time: float, now: float = 0.0, sound: bool = True) -> None:
        """`time` is on the wall clock, and `now` on the monotonic one."""
        last = self._last
        finite = math.isfinite((last.loss or 0) + (last.gradient_norm or 0)) and not last.nonfinite_weights
        doubted = self._past.leap or self.rising_since() is not None or self._probation.harmed
        healthy = sound and finite and not self._ledger.harmed and not doubted
        self.checkpoints.add(Checkpoint(step, path, healthy, time), now)
        self.trail.cut()

    def rising_since(self) -> int | None:
        """The onset of a rise that has not yet lasted long enough to be an incident, but is no lone, mild value."""
        rises = self._rises()
        return min(one.onset for one in rises) if sum(one.length + one.gross for one in rises) > 1 else None

    def end(self) -> Sequence[Incident]:
        """The run has made its last step, so what is in doubt now stays so."""
        if (onset := self.rising_since()) is not None:
            self._last_doubt = (
                f"It ended while the loss or the gradients were far above usual, from step {onset:,}."
            )
            self.checkpoints.spoil(onset - 1)
        elif {one.highest_rate for one in self.trail.stretches} == {0}:
            self._last_doubt = "The learning rate was never above 0."
        for kind, detector in self._detectors.items():
            if kind not in self._findings and (finding := detector.conclude(self._step, self._past)):
                self._findings[kind] = finding
        return self._update()

    def weights_ruined(self, origin: Origin) -> Sequence[Incident]:
        """The weights or the running statistics that the last step left were found not to be finite."""
        self.checkpoints.spoil(self._step)
        if (detector := self._detectors.get("nonfinite")) is None:
            return ()
        found = self._findings.get("nonfinite")
        spread = origin.source == "weight" and found and not found.fatal  # so it did not begin there
        sample = Sample(self._step, time=0.0, nonfinite_weights=True, origin=None if spread else origin)
        if (finding := detector.observe(sample, self._past)) is not None:
            self._findings["nonfinite"] = finding
        return self._update()

    def facts(self, incident: Incident) -> Facts:
        """Its detector's clues, and the `redacted` message. They belong with the other facts that are stored."""
        return self._ledger.facts.get(incident.number, {})

    def advise_again(self) -> Sequence[Incident]:
        return self._ledger.advise_again()

    def as_it_stands(self, incident: Incident) -> Incident:
        """The same change, with the latest advice."""
        now = self._ledger.incident(incident.number) or incident
        same = now.severity == incident.severity and now.resolved_step == incident.resolved_step
        return now if same else incident

    def resume(self, state: Mapping[str, Any], step: int, known: bool, later: Iterable[Sample] = ()) -> float:
        """Carry on from another process's `state()`, after which that one made the steps `later`.

        The coming sample is `step`. That is the run's own count if `known`, and else a count that began again.
        Incidents that were open come out of `observe` as resolved, once the steps show that they are over.
        Gives the seconds that went into steps which no longer count.
        """
        since = self.checkpoints.since
        self.restore(state)
        self.checkpoints.since = since
        for sample in later:
            self.trail.add(sample)
        self.trail.cut()
        near, seconds = self.trail.around(step), self.trail.seconds
        numbers = [one["number"] for one in state["ledger"]["incidents"] if one["resolved_step"] is None]
        numbers += state.get("probation", ())  # release 0.1 has none
        waiting = [one for one in self.incidents() if one.number in numbers and one.severity != "info"]
        # From a checkpoint that was saved in the midst of trouble, the trouble must be found again.
        harmed = [one.step for one in waiting if one.kind in BLOW_UPS and one.step < step]
        self._probation = Probation(
            waiting, Recovery(self._past, self.trail, min(harmed)) if harmed else None
        )
        if not known or (near and near[0].loss > self._past.losses.high and not harmed):
            self._start_again(tuple(self._thresholds))  # what was usual at the end is not usual back here
        if isinstance(detector := self._detectors.get("bad_resume"), BadResume):
            detector.expect(self.trail, step, known, any(one.kind in BLOW_UPS for one in waiting))
        if known:
            self._rewind(step)
        else:
            if self.checkpoints.saved:  # it can have come back to the last one at best
                self.trail.rewind(self.checkpoints.saved[-1].step + 1)
            self.trail.count_again()
            self.checkpoints.saved.clear()
        return seconds - self.trail.seconds

    def restarted(self, attempts: Sequence[Attempt], by_launcher: bool) -> Sequence[Incident]:
        """The run's attempts, of which the last is this one and has made a step."""
        detector = self._detectors.get("crash_loop")
        if isinstance(detector, CrashLoop) and (finding := detector.expect(attempts, by_launcher)):
            self._findings["crash_loop"] = finding
            return self._update()
        return ()

    def observe(self, sample: Sample) -> Sequence[Incident]:
        with np.errstate(all="ignore"):  # a ruined run's figures overflow, and that is no error of ours
            return self.observe_quietly(sample)

    def observe_quietly(self, sample: Sample) -> Sequence[Incident]:
        """The same, for a caller that has silenced numpy for a whole batch."""
        if sample.actions and any(one.saves for one in sample.actions):
            sample = self._without_what_was_undone(sample)
        elif sample.loss is None and sample.losses:
            sample = replace(sample, loss=total_of(sample.losses))
        if sample.custom is None or not sample.is_aside:
            if self.trail.step is not None and sample.step < self.trail.step:
                self._rewind(sample.step)
            self.trail.add(sample)
            self._last, self._step = sample, sample.step
        elif sample.step > self._step:
            self._step = sample.step
        if self.purpose.observe(sample):  # what was found under the other kind no longer stands
            self._renew(
                [kind for kind in self._thresholds if kind in RISES or KINDS[kind].trainings != TRAININGS]
            )
        past, failing = self._past, self._failing
        past.read(sample)
        self._measured = self._measured or sample.loss is not None or sample.gradient_norm is not None
        self._ledger.unrest.observe(sample, past)
        if self._stalled is not None and sample.step_seconds and (sample.time or 0) > self._ticked:
            self._stalled = None  # the next tick would end it too, but many steps later
        findings: dict[Kind, Finding] = {}
        for kind, detector in self._detectors.items():
            try:
                finding = self._retry(kind, sample) if kind in failing else detector.observe(sample, past)
            except Exception as error:
                if self._health is None:
                    raise
                failing[kind] = self._health.guard(f"detector_{kind}")
                failing[kind].failed(kind, error)
                finding = self._findings.get(kind)  # an error of ours ends no trouble
            if finding is not None:
                findings[kind] = finding
        if "bad_resume" in findings and "bad_resume" not in self._ledger.open:
            # The old baselines would page for the same fault again, as a rise.
            findings = {kind: finding for kind, finding in findings.items() if kind not in RISES}
            self._start_again(
                tuple(kind for kind in self._thresholds if kind not in ("bad_resume", "nonfinite"))
            )
        self._findings = findings
        if past.outdated and findings.keys().isdisjoint(BLOW_UPS):
            self._start_again(tuple(kind for kind in self._thresholds if not KINDS[kind].own_past))
        past.outdated = False
        if not findings and not self._ledger.open:
            past.learn()
            changes: Sequence[Incident] = ()
        else:
            self._learn_or_freeze(sample)
            changes = self._update()
        if self._probation.waiting:
            return [*self._probation.observe(sample, self._ledger.open), *changes]
        return changes

    def tick(self, now: float, activity: Activity) -> Sequence[Incident]:
        if not self._stall_on:
            return ()
        self._ticked = now
        before, self._stalled = self._stalled, self._stall.tick(now, activity, self._step)
        return () if self._stalled is before else self._update()

    def rebaseline(self) -> Sequence[Incident]:
        """A planned change: open incidents end, and baselines start again."""
        waiting, self._probation = self._probation.waiting, Probation()
        if self.purpose.objective is not None:
            self.purpose.objective.restart()
        self._start_again(tuple(self._thresholds))
        return [*waiting, *self._update()]

    def incidents(self) -> list[Incident]:
        """Oldest first. Beyond a thousand, old `info` ones go first."""
        return self._ledger.incidents()

    def open_incidents(self) -> list[Incident]:
        return self._ledger.open_incidents()

    def state(self, *, with_incidents: bool = True) -> dict[str, Any]:
        """Baselines and incidents, as plain JSON. Step time and memory belong to a process, and stay out."""
        return {
            "step": self._step,
            "longest_gap": self._stall.longest_gap,
            "baselines": self._past.state(),
            "ledger": self._ledger.state(with_incidents),
            "trail": self.trail.state(),
            "purpose": self.purpose.state(),
            "probation": [one.number for one in self._probation.waiting],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from `state()`. If that is damaged, this raises and changes nothing."""
        past, ledger, trail = Baselines(self.purpose), Ledger(), Trail()
        step, gap = int(state["step"]), float(state["longest_gap"])
        past.restore(state["baselines"])
        ledger.restore(state["ledger"], step)
        trail.restore(state["trail"])
        self.purpose.restore(state.get("purpose", {}))  # release 0.1 has none
        self._start_again(tuple(self._thresholds))
        self.trail = trail
        self._past, self._ledger, self._step = past, ledger, step
        self._stall.remember(gap)

    def _without_what_was_undone(self, sample: Sample) -> Sample:
        for onset in (one.onset for one in sample.actions if one.onset is not None):
            self.checkpoints.spoil(onset)
            self._past.forget(LAG)
            self._past.leap = None
            self._renew([kind for kind in (*BLOW_UPS, "spike") if kind in self._thresholds])
        return Sample(sample.step, step_seconds=sample.step_seconds, time=sample.time, actions=sample.actions)

    def _rises(self) -> list[Excursion]:
        detectors: list[Any] = [self._detectors[kind] for kind in RISES if kind in self._detectors]
        return [one.high for one in detectors if one.high.length]

    def _rewind(self, step: int) -> None:
        self.trail.rewind(step)
        self.checkpoints.rewind(step)
        if (objective := self.purpose.objective) is not None and objective.best_step >= step:
            objective.restart()

    def _start_again(self, kinds: tuple[Kind, ...]) -> None:
        self._past = Baselines(self.purpose)
        self._recovery: Recovery | None = None  # while the baselines are frozen
        self._frozen = self._since_peak = 0
        self._renew(kinds)

    def _renew(self, kinds: Sequence[Kind]) -> None:
        renewed = self._detectors | {kind: DETECTORS[kind](**self._thresholds[kind]) for kind in kinds}
        apply = (kind for kind in self._thresholds if self.training in KINDS[kind].trainings)
        self._detectors = {kind: renewed[kind] for kind in apply if kind in renewed}
        self._findings = {kind: one for kind, one in self._findings.items() if kind not in kinds}

    def _learn_or_freeze(self, sample: Sample) -> None:
        """A rise lasts until its figure is back and the loss is too, or until it has proved harmless."""
        findings, leader = self._findings, self._ledger.leader
        rises = [findings[kind] for kind in RISES if kind in findings]
        if rises and self._recovery is None:
            self._past.forget(LAG)
            self._recovery = Recovery(self._past, self.trail, min(rise.step for rise in rises))
        if (recovery := self._recovery) is not None:
            recovery.observe(sample.loss)
            if not rises and leader is not None and recovery.as_good is False:
                rises.append(findings.setdefault(leader, self._ledger.open[leader][0]))
        if not rises or recovery is None:
            self._recovery, self._frozen = None, 0
            self._past.learn()
            return
        self._frozen += 1
        self._since_peak = 0 if any(rise.peak_step == self._step for rise in rises) else self._since_peak + 1
        held = self._frozen >= SETTLE and self._since_peak >= SETTLE // 4
        if held and not findings.keys() & {"nonfinite", "loss_divergence"} and recovery.as_good:
            self._start_again(tuple(kind for kind in self._thresholds if not KINDS[kind].own_past))

    def _update(self) -> Sequence[Incident]:
        findings = self._findings
        if self._stalled is not None:
            findings = {**findings, "stall": self._stalled}
        changed = self._ledger.update(findings, self._step)
        self._findings = {kind: one for kind, one in self._findings.items() if KINDS[kind].severities}
        return changed

    def _retry(self, kind: Kind, sample: Sample) -> Finding | None:
        if not self._failing[kind].has_rested():
            return self._findings.get(kind)
        finding = self._detectors[kind].observe(sample, self._past)
        self._failing.pop(kind).worked(kind)
        return finding
