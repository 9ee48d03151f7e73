"""Follows the model's gradients from backward to the update.

A reading is taken when they are ready, and kept as pending. An optimizer's step commits it for that optimizer's
parameters, so a later backward (a GAN's generator, say) cannot pollute it. With no such step, `log()` commits it.
"""

import time
from collections.abc import Callable

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.collectors.finite_check import FiniteCheck, check_weights
from gradlens_otel.collectors.gradients.clearing import Clearing
from gradlens_otel.collectors.gradients.reading import AppliedGradient, GradientReader, Reading
from gradlens_otel.collectors.gradients.schedule import ReadingSchedule
from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.collectors.step import Step
from gradlens_otel.loop.engines.pieces import LocalGradients, Unavailable
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.torch_access.model.optimizers import OptimizerMask
from gradlens_otel.torch_access.model.scaler import Scale

_STEPS_WITHOUT_LOG = 200


class GradientCollector(Subscriber):
    """`hand_over` takes a gradient that the next one would otherwise overwrite before `log()` is called."""

    def __init__(self, context: CollectorContext, hand_over: Callable[[Step], None]) -> None:
        self.guard = context.health.guard("gradients")
        self.parts: list[AppliedGradient] = []  # committed in this step
        self.weights_before: FiniteCheck | None = None
        self._context, self._tracker, self._scaler = context, context.tracker, context.scaler
        self._hand_over = hand_over
        self._reader = GradientReader(context.copier, Clearing(context.copier, self.guard))
        self.schedule = ReadingSchedule(context)
        self.updated = False  # in this step, whether or not its gradient was read
        self._rested = False  # in the step before
        self._pending: Reading | None = None
        self._unlogged = 0
        self._absent = False  # it has been said that figures are

    def stop(self) -> None:
        self._reader.clearing.stop()
        self.schedule.rest(False)
        self.parts, self._pending, self.updated = [], None, False

    def release(self) -> None:
        self._reader.release()
        self._scaler.scaler = None

    def check_weights(self) -> FiniteCheck | None:
        tracker, guard = self._tracker, self._context.health.guard("weights")
        return guard(lambda: check_weights(tracker.layout, self._context.copier, tracker.engine.weights()))

    def pending(self) -> Reading | None:
        """The gradient that an optimizer is about to apply."""
        self._tracker.notice_missed_pass()
        return self._pending

    def pending_on_devices(self) -> list[tuple[list[int], Tensor]]:
        """Its norms, where they can be used with no wait."""
        return self._reader.norms.on_devices()

    def finish(self) -> list[AppliedGradient]:
        """End the step, and give its gradient."""
        self.updated, self._rested = False, self.schedule.resting
        if self._rested:
            return []
        if self._tracker.backward.fired:
            self._tracker.notice_missed_pass()
        pending, parts, clearing = self._pending, self.parts, self._reader.clearing
        self.parts, self._pending = [], None
        clearing.updated |= clearing.by_hand
        whole = len(parts) == 1 and parts[0].mask is None and parts[0].reading is pending
        if pending is not None and not whole:
            parts = self._with_uncommitted(parts, pending)
        if parts and (unknown_reason := parts[-1].reading.sharding.unknown_reason):
            self._say_absent(unknown_reason)
        elif not parts:
            self._rested = self.schedule.every > 1
            self._tracker.step_had_no_gradient()
        return parts

    def gradients_ready(self, gradients: LocalGradients | Unavailable | None, order: list[int]) -> None:
        """The tracker calls this behind our guard."""
        if self.schedule.resting:
            return
        before, self._pending, scaler = self._pending, None, self._scaler
        if isinstance(gradients, Unavailable):
            self._say_absent(gradients)
        if not isinstance(gradients, LocalGradients):
            return
        reading = self._reader.read(self._tracker.layout, gradients, order, not self._rested)
        if not scaler.searched:
            scaler.search()
        reading.scale = scaler.scale() if scaler.scaler or self._tracker.engine.scales_loss else None
        reading.unknown_scale = scaler.ambiguous
        if before is not None and _was_skipped(before, reading.scale, self.parts):
            self._flush_unlogged([AppliedGradient(before)])
        elif before is not None and self._may_be_guarded(before, reading):
            self._flush_unlogged([AppliedGradient(before, discarded=True)])
        self._pending = reading
        if reading.norms.known_nonfinite:
            # The update is about to spread NaN to every weight, and with it the evidence.
            self.weights_before, self._context.requests.sample = self.check_weights(), True
        elif self._reader.weights and not self.schedule.loss_is_finite():
            self.weights_before = self._reader.read_weights()
        if self.schedule.every > 1 and (reading.scale or reading.unknown_scale):
            self.schedule.refuse("only they show which steps the loss scaler skips")
        elif self.schedule.every > 1 and reading.sharding.ranks:
            self.schedule.refuse("the shards' norms must be added up in the same steps")
        if self._absent and reading.sharding.unknown_reason is None:
            self._absent = False
            self.guard.status.available()

    def after_update(self, optimizer: Optimizer, trained: OptimizerMask | None) -> None:
        if trained is not None and self.schedule.resting:
            self.updated = self._reader.clearing.updated = True
        elif trained is not None:
            self.guard(self._commit, optimizer, trained)

    def _commit(self, optimizer: Optimizer, trained: OptimizerMask) -> None:
        reading, clearing = self._pending, self._reader.clearing
        clearing.updated, clearing.by_hand = True, False
        by_engine = self._tracker.engine.scales_loss and self._tracker.loss_scale()
        if not by_engine and self._scaler.confirm(optimizer) and reading is not None:
            scale = self._scaler.scale()
            reading.scale, reading.unknown_scale = scale and scale._replace(unscaled=frozenset()), False
        if reading is None or len(trained.mask) != len(reading.selection.present):
            return
        for part in self.parts:
            if part.mask is None or len(part.mask) != len(trained.mask) or (part.mask & trained.mask).any():
                if part.reading is reading:
                    return  # a wrapper or subclass, reporting the same step again
                self._flush_unlogged(self.parts)
                self.parts = []
                break
        self.parts.append(AppliedGradient(reading, None if trained.whole else trained.mask, id(optimizer)))

    def _may_be_guarded(self, before: Reading, now: Reading) -> bool:
        """Whether the loop may have thrown away a gradient for not being finite. On a device, only the worker knows."""
        if before.scale or before.unknown_scale or before.sharding.ranks:
            return False
        bad = before.norms.known_nonfinite
        cleared = self._reader.clearing.replaced or (bad and not now.norms.known_nonfinite)
        unused = id(before) not in [id(part.reading) for part in self.parts]
        return cleared and unused and (bad or self._context.copier.sent > 0)

    def _with_uncommitted(self, parts: list[AppliedGradient], pending: Reading) -> list[AppliedGradient]:
        if not parts:
            return [AppliedGradient(pending)]
        if parts[0].mask is not None and parts[0].reading.selection.names is pending.selection.names:
            # What no optimizer applied still belongs to the model's gradient, unless it is left from earlier.
            rest = np.zeros(len(parts[0].mask), bool)
            rest[pending.fired] = True
            for part in parts:
                rest &= False if part.mask is None else ~part.mask
            if rest.any():
                parts.append(AppliedGradient(pending, rest))
        elif parts[0].reading is not pending and _was_skipped(pending, self._scaler.scale(), parts):
            self._flush_unlogged(parts)
            return [AppliedGradient(pending)]
        return parts

    def _flush_unlogged(self, parts: list[AppliedGradient]) -> None:
        self._unlogged += not parts[0].discarded
        if self._unlogged == _STEPS_WITHOUT_LOG and not self._tracker.phases.started:
            made = f"{self._unlogged} steps were made with no call of log()"
            self.guard.status.say_once("unlogged", f"{made}, so the loss and speed are unknown.")
        step = Step(self._tracker.step + 1, time.monotonic(), parts, self._context.copier.sent)
        step.weights_before, self.weights_before = self.weights_before, None
        self._hand_over(step)

    def _say_absent(self, trouble: Unavailable) -> None:
        self._absent = True
        self.guard.status.unavailable(trouble.reason, f"gradient figures are absent: {trouble.why}.")


def _was_skipped(reading: Reading, now: Scale | None, parts: list[AppliedGradient]) -> bool:
    """Whether the scaler has moved on from a reading that no optimizer applied."""
    if reading.scale is None or now is None or reading.scale.updates == now.updates:
        return False
    return not any(part.reading is reading for part in parts)
