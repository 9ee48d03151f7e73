"""Runs the detectors over a run's samples, live or from a log."""

import math
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from gradlens_otel.catalog import Kind
from gradlens_otel.detectors.bad_resume import BadResume
from gradlens_otel.detectors.baseline import Baselines
from gradlens_otel.detectors.checkpoints import Checkpoints
from gradlens_otel.detectors.finding import Detector, Finding
from gradlens_otel.detectors.ledger import Ledger
from gradlens_otel.detectors.series import LAG
from gradlens_otel.detectors.settings import DETECTORS, thresholds
from gradlens_otel.detectors.stall import Stall
from gradlens_otel.detectors.trail import Trail
from gradlens_otel.guard import MAX_ERRORS_IN_A_ROW, Health
from gradlens_otel.records import Activity, Checkpoint, Incident, Sample

SETTLE = 1000  # steps after which a higher loss or gradient that has stopped rising is the usual one
_RISES: tuple[Kind, ...] = ("exploding_gradients", "loss_divergence")


class Judge:
    """Each method that takes news gives the incidents that it opened, escalated or resolved.

    One thread uses a judge. With `health`, a detector's errors are counted; without, they are raised.
    """

    def __init__(
        self,
        overrides: Mapping[str, Any] = MappingProxyType({}),
        *,
        stall_after: float | None = None,
        health: Health | None = None,
    ) -> None:
        self._thresholds = thresholds(overrides)
        self._stall_on = "stall" in self._thresholds
        self._stall = Stall(**self._thresholds.pop("stall", {}))
        self._stall.fixed = stall_after
        self._stalled: Finding | None = None
        self._ticked = 0.0
        self._health = health
        self._ledger = Ledger()
        self._step = 0
        self._finite = True
        self.trail = Trail()
        self._detectors: dict[Kind, Detector] = {}
        self._findings: dict[Kind, Finding] = {}
        self._start_again(tuple(self._thresholds))

    @property
    def stall_limit(self) -> float:
        """Seconds that an undeclared gap may last."""
        return self._stall.limit

    @property
    def checkpoints(self) -> Checkpoints:
        return self._ledger.checkpoints

    def checkpoint(self, step: int, path: str, time: float, sound: bool = True) -> None:
        self.checkpoints.add(Checkpoint(step, path, sound and self._finite and not self._ledger.harmed, time))
        self.trail.cut()

    def resume(self, state: Mapping[str, Any], step: int, known: bool, later: Iterable[Sample] = ()) -> None:
        """Carry on from another process's `state()`, after which that one made the steps `later`.

        The coming sample is `step`. That is the run's own count if `known`, and else a count that began again.
        """
        since = self.checkpoints.since
        self.restore(state)
        self.checkpoints.since = since
        for sample in later:
            self.trail.add(sample)
        self.trail.cut()
        near = self.trail.around(step)
        if not known or (near and near[0].loss > self._past.losses.high):
            self._start_again(tuple(self._thresholds))  # what was usual at the end is not usual back here
        if isinstance(detector := self._detectors.get("bad_resume"), BadResume):
            detector.expect(self.trail, step, known)
        if known:
            self._rewind(step)
            return
        if self.checkpoints.saved:  # it can have come back to the last one at best
            self.trail.rewind(self.checkpoints.saved[-1].step + 1)
        self.trail.count_again()
        self.checkpoints.saved.clear()

    def observe(self, sample: Sample) -> Sequence[Incident]:
        with np.errstate(all="ignore"):  # a ruined run's figures overflow, and that is no error of ours
            return self._observe(sample)

    def tick(self, now: float, activity: Activity) -> Sequence[Incident]:
        if not self._stall_on:
            return ()
        self._ticked = now
        before, self._stalled = self._stalled, self._stall.tick(now, activity, self._step)
        return () if self._stalled is before else self._update()

    def rebaseline(self) -> Sequence[Incident]:
        """A planned change: open incidents end, and baselines start again."""
        self._start_again(tuple(self._thresholds))
        return self._update()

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
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from `state()`. If that is damaged, this raises and changes nothing."""
        past, ledger, trail = Baselines(), Ledger(), Trail()
        step, gap = int(state["step"]), float(state["longest_gap"])
        past.restore(state["baselines"])
        ledger.restore(state["ledger"], step)
        trail.restore(state["trail"])
        self._start_again(tuple(self._thresholds))
        self.trail = trail
        self._past, self._ledger, self._step, self._stall.longest_gap = past, ledger, step, gap

    def _observe(self, sample: Sample) -> Sequence[Incident]:
        if self.trail.step is not None and sample.step < self.trail.step:
            self._rewind(sample.step)
        self.trail.add(sample)
        self._finite = (
            math.isfinite((sample.loss or 0) + (sample.gradient_norm or 0)) and not sample.nonfinite_weights
        )
        self._step, past = sample.step, self._past
        past.read(sample)
        self._ledger.unrest.observe(sample, past)
        if self._stalled is not None and sample.step_seconds and (sample.time or 0) > self._ticked:
            self._stalled = None  # the next tick would end it too, but many steps later
        findings: dict[Kind, Finding] = {}
        for kind, detector in self._detectors.items():
            try:
                if (finding := detector.observe(sample, past)) is not None:
                    findings[kind] = finding
            except Exception as error:
                self._failed(kind, error)
        if "bad_resume" in findings and "bad_resume" not in self._ledger.open:
            # The old baselines would page for the same fault again, as a rise.
            findings = {kind: finding for kind, finding in findings.items() if kind not in _RISES}
            self._start_again(
                tuple(kind for kind in self._thresholds if kind not in ("bad_resume", "nonfinite"))
            )
        self._findings = findings
        if not findings and not self._ledger.open:
            self._frozen = 0
            past.learn()
            return ()
        self._learn_or_freeze()
        return self._update()

    def _rewind(self, step: int) -> None:
        self.trail.rewind(step)
        self.checkpoints.rewind(step)

    def _start_again(self, kinds: tuple[Kind, ...]) -> None:
        self._past = Baselines()
        self._frozen = self._since_peak = 0
        for kind in kinds:
            self._detectors[kind] = DETECTORS[kind](**self._thresholds[kind])
            self._findings.pop(kind, None)

    def _learn_or_freeze(self) -> None:
        rises = [self._findings[kind] for kind in _RISES if kind in self._findings]
        if not rises:
            self._frozen = 0
            self._past.learn()
            return
        if not self._frozen:
            self._past.forget(LAG)
        self._frozen += 1
        self._since_peak = 0 if any(rise.peak_step == self._step for rise in rises) else self._since_peak + 1
        finite = "nonfinite" not in self._findings
        if self._frozen >= SETTLE and self._since_peak >= SETTLE // 4 and finite:
            own_past = ("nonfinite", "dead_units", "not_learning", "slowdown", "memory_growth")
            self._start_again(tuple(kind for kind in self._thresholds if kind not in own_past))

    def _update(self) -> Sequence[Incident]:
        findings = self._findings
        if self._stalled is not None:
            findings = {**findings, "stall": self._stalled}
        changed = self._ledger.update(findings, self._step)
        self._findings.pop("spike", None)  # it is over as soon as it is recorded
        return changed

    def _failed(self, kind: Kind, error: Exception) -> None:
        if self._health is None:
            raise error
        guard = self._health.guard(f"detector_{kind}")
        guard.count(error)
        if guard.errors >= MAX_ERRORS_IN_A_ROW:
            guard.unavailable("errors", f"{guard.name} is switched off after repeated errors.")
            guard.enabled = False
            del self._thresholds[kind]
            self._detectors = {name: other for name, other in self._detectors.items() if name != kind}
