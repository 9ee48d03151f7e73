"""Follows the model's gradients from backward to the update.

A reading is taken when the engine says that they are ready, and kept as pending. An optimizer's step commits it
for that optimizer's parameters, so a later backward (a GAN's generator, say) cannot pollute it. With no such
step, `log()` commits it.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.optim import Optimizer

from gradlens_otel.collectors.engines import ENGINES
from gradlens_otel.collectors.engines.base import Unavailable
from gradlens_otel.collectors.engines.plain import UNKNOWN_REDUCTION, Plain, uses_compiled_autograd
from gradlens_otel.collectors.gradients.clearing import Clearing
from gradlens_otel.collectors.gradients.reading import GradientReader, Part, Reading
from gradlens_otel.collectors.hooks.backward import BackwardHooks
from gradlens_otel.collectors.hooks.global_hooks import OPTIMIZER_STEP
from gradlens_otel.collectors.hooks.internals import (
    current_backward,
    dispatch_modes,
    has_peers,
    is_transformed,
    unobserved,
    untraced,
)
from gradlens_otel.collectors.model.layout import Layout
from gradlens_otel.collectors.model.scaler import Scale
from gradlens_otel.collectors.model.soundness import Soundness, check_weights
from gradlens_otel.collectors.signals.base import Surroundings
from gradlens_otel.collectors.signals.sampler import Sampler
from gradlens_otel.collectors.system.waits import Waits

_SEARCHES = (10, 100)  # the backward passes at which an engine that is still unknown is looked for again
_NO_BACKWARD = Unavailable(
    "no_backward",
    "the optimizer steps, but no backward() reaches the model's parameters. If you set .grad yourself, call "
    "read_gradients() after that",
)


class GradientFollower:
    def __init__(self, layout: Layout, around: Surroundings, sampler: Sampler, waits: Waits) -> None:
        self.layout = layout
        self.guard = around.health.guard("gradients")
        self.active = self.has_read = False
        self.parts: list[Part] = []  # committed in this step
        self.weights_before: Soundness | None = None
        # It takes a gradient that the next one would otherwise overwrite before `log()` is called.
        self.spill: Callable[[list[Part]], None] = lambda parts: None
        self._around, self._sampler, self._scaler = around, sampler, around.scaler
        self._hooks = BackwardHooks(waits, self.guard)
        self.engine = Plain(layout, self._hooks)
        self._reader = GradientReader(around.copier, Clearing(around.copier, self.guard))
        self._pending: Reading | None = None
        self._looked_again = False  # for an engine that was set up after watch()
        self._refused: Unavailable | None = None  # by an engine, for which read_gradients() is no remedy
        self._passes = 0  # since the model was scanned
        self._steps_unread = 0  # of an optimizer, since the last pass
        self._inside_backward = -1  # the backward pass during which an optimizer stepped
        sampler.on_first_call = self._before_first_backward

    def attach(self) -> None:
        self.active = True
        self.guard(self._follow_model)
        OPTIMIZER_STEP.add(self._after_optimizer)

    def detach(self) -> None:
        self.active = False
        self.engine.detach()
        OPTIMIZER_STEP.remove(self._after_optimizer)
        self._reader.clearing.stop()
        self.parts, self._pending = [], None

    def release(self) -> None:
        self.layout.release()
        self._reader.release()
        self._scaler.scaler = self._scaler.of_engine = None
        name, self.engine = self.engine.name, Plain(self.layout, self._hooks)
        self.engine.name = name

    def read_by_hand(self) -> None:
        if self._hooks.thin:
            self.guard(self._hooks.missed)  # this reading makes up for it
        self.guard(self._on_ready, [], by_hand=True)

    def check_weights(self) -> Soundness | None:
        guard = self._around.health.guard("weights")
        return guard(lambda: check_weights(self.layout, self._around.copier, self.engine.weights()))

    def pending(self) -> Reading | None:
        """The gradient that an optimizer is about to apply."""
        if self._hooks.fired:
            self._settle_unread()
        return self._pending

    def finish(self) -> list[Part]:
        """End the step, and give its gradient."""
        if self._hooks.fired:
            self._settle_unread()
        parts, pending, clearing = self.parts, self._pending, self._reader.clearing
        self.parts, self._pending = [], None
        clearing.updated |= clearing.by_hand
        if pending is not None and not (
            len(parts) == 1 and parts[0].mask is None and parts[0].reading is pending
        ):
            parts = self._with_uncommitted(parts, pending)
        if parts and (doubt := parts[-1].reading.sharding.doubt):
            self._absent(doubt)
        elif not parts and not self.guard.reason:
            unseen = self._steps_unread == 1 and not self.has_read and has_peers()  # it may have been wrapped
            if unseen or not self.layout.is_current() or uses_compiled_autograd():
                self._follow_model()
            elif self._steps_unread > 16:
                self._follow_model()  # swap_tensors, for one, drops hooks and keeps the objects
                self._absent(_NO_BACKWARD)
        return parts

    def _follow_model(self) -> None:
        """Scan the model and hook its parameters: at the start, and whenever they have been replaced."""
        self.engine.detach()
        self.layout, self._passes = Layout(self.layout.roots), 0
        self._around.hook.follow(self.layout)
        self._choose_engine()

    def _choose_engine(self) -> None:
        engines = (kind(self.layout, self._hooks) for kind in ENGINES)
        engine = next(one for one in engines if one.claims())
        self.engine.patches.undo()  # the hooks are shared
        self.engine, self._refused = engine, None
        guard: Callable[..., object] = self.guard
        engine.on_update = partial(guard, self._commit)
        self._scaler.of_engine = None if type(engine).loss_scale is Plain.loss_scale else engine.loss_scale
        if (trouble := engine.attach(partial(guard, self._on_ready))) is not None:
            engine.detach()
            self._absent(trouble)
            self._scaler.of_engine = None
            self._refused = trouble if type(engine).attach is not Plain.attach else None

    def _before_first_backward(self) -> None:
        """Wrapping or loading a model after `watch` may have replaced the parameters that were hooked."""
        if self.has_read or self.engine.patching:
            return
        changed = (has_peers() and not self._looked_again) or not self.layout.is_current()
        if changed and Layout(self.layout.roots).is_hookable():
            self._looked_again = True
            self.guard(self._follow_model)

    def _on_ready(self, fired: list[int], by_hand: bool = False) -> None:
        if not self.active or (dispatch_modes() and is_transformed()):
            return
        self.has_read, self._steps_unread = True, 0
        if not self.layout.seems_current(len(fired)):
            self._follow_model()
            fired = []
        self._passes += 1
        unknown = self._passes in _SEARCHES and self.guard.reason == UNKNOWN_REDUCTION.reason
        if (self._passes == 1 or unknown) and not self.engine.patching:
            self._choose_engine()  # the model may have been wrapped since it was scanned
        fired = fired or list(range(len(self.layout.parameters)))[::-1]
        if torch.is_grad_enabled() or dispatch_modes():
            ready = unobserved(self._read)(fired, by_hand)
        else:
            ready = self._read(fired, by_hand)
        if ready and self._sampler.busy:
            self._sampler.guard(
                self._sampler.after_backward, self.layout, self.engine, by_hand, self._reader.readings
            )

    def _read(self, fired: list[int], by_hand: bool) -> bool:
        before, self._pending, scaler = self._pending, None, self._scaler
        if (gradients := self._refused or self.engine.gradients(by_hand)) is None:
            return False
        if self._inside_backward == current_backward() != -1:
            gradients = Unavailable("optimizer_in_backward", "the optimizer steps inside backward()")
        reading = (
            gradients
            if isinstance(gradients, Unavailable)
            else self._reader.read(self.layout, gradients, fired)
        )
        if isinstance(reading, Unavailable):
            self._absent(reading)
            return False
        if not scaler.searched:
            scaler.search()
        reading.scale, reading.unknown_scale = (
            (scaler.scaler or scaler.of_engine) and scaler.scale(),
            scaler.ambiguous,
        )
        if before is not None and _was_skipped(before, reading.scale, self.parts):
            self.spill([Part(before)])
        elif before is not None and self._may_be_guarded(before, reading):
            self.spill([Part(before, discarded=True)])
        self._pending = reading
        if reading.norms.known_nonfinite:
            # The update is about to spread NaN to every weight, and with it the evidence.
            self.weights_before, self._around.requests.sample = self.check_weights(), True
        elif reading.weights is not None:
            self.weights_before = reading.weights
        if self.guard.reason and reading.sharding.doubt is None:
            self.guard.available()
        return True

    def _may_be_guarded(self, before: Reading, now: Reading) -> bool:
        """Whether the loop may have thrown away a gradient for not being finite. On a device, only the worker knows."""
        if before.scale or before.unknown_scale or before.sharding.ranks:
            return False
        bad = before.norms.known_nonfinite
        cleared = self._reader.clearing.replaced or (bad and not now.norms.known_nonfinite)
        unused = id(before) not in [id(part.reading) for part in self.parts]
        return cleared and unused and (bad or self._around.copier.sent > 0)

    def _settle_unread(self) -> None:
        """A backward pass may have gone unnoticed."""
        if self._hooks.thin and self._hooks.missed():
            self._pending = None

    @untraced
    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if self.active and not self.engine.stepping and not (dispatch_modes() and is_transformed()):
            self.guard(self._commit, optimizer)

    def _commit(self, optimizer: Optimizer) -> None:
        if (trained := self._around.optimizers.stepped(optimizer, self.layout)) is None:
            return
        self._steps_unread += 1
        if self._hooks.fired:
            self._settle_unread()
        if self._sampler.busy:
            self._sampler.guard(self._sampler.after_optimizer, trained.mask)
        self._around.hook.last_update = time.monotonic()
        if (task := current_backward()) != -1:
            self._inside_backward, self._pending = task, None
            return
        reading, clearing = self._pending, self._reader.clearing
        clearing.updated, clearing.by_hand = True, False
        if self._scaler.confirm(optimizer) and reading is not None:
            scale = self._scaler.scale()
            reading.scale, reading.unknown_scale = scale and scale._replace(unscaled=frozenset()), False
        if reading is None or len(trained.mask) != len(reading.selection.present):
            return
        for part in self.parts:
            if part.mask is None or len(part.mask) != len(trained.mask) or (part.mask & trained.mask).any():
                if part.reading is reading:
                    return  # a wrapper or subclass, reporting the same step again
                self.spill(self.parts)
                self.parts = []
                break
        self.parts.append(Part(reading, None if trained.whole else trained.mask, id(optimizer)))

    def _with_uncommitted(self, parts: list[Part], pending: Reading) -> list[Part]:
        if not parts:
            return [Part(pending)]
        if parts[0].mask is not None and parts[0].reading.selection.names is pending.selection.names:
            # What no optimizer applied still belongs to the model's gradient, unless it is left from earlier.
            rest = np.zeros(len(parts[0].mask), bool)
            rest[pending.fired] = True
            for part in parts:
                rest &= False if part.mask is None else ~part.mask
            if rest.any():
                parts.append(Part(pending, rest))
        elif parts[0].reading is not pending and _was_skipped(pending, self._scaler.scale(), parts):
            self.spill(parts)
            return [Part(pending)]
        return parts

    def _absent(self, trouble: Unavailable) -> None:
        self.guard.unavailable(trouble.reason, f"gradient figures are absent: {trouble.why}.")


def _was_skipped(reading: Reading, now: Scale | None, parts: list[Part]) -> bool:
    """Whether the scaler has moved on from a reading that no optimizer applied."""
    if reading.scale is None or now is None or reading.scale.updates == now.updates:
        return False
    return not any(part.reading is reading for part in parts)
