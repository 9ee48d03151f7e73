"""Every parameter's gradient norm, on every step.

A reading is taken at the end of each backward pass and kept as pending. An optimizer's step commits it for
that optimizer's parameters, so a later backward (a GAN's generator, say) cannot pollute it. With no such
step, `log()` commits it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gradlens_otel.collectors import copier as copiers
from gradlens_otel.collectors.copier import Gathered, HostCopier, is_readable, settle
from gradlens_otel.collectors.engines.sharding import WHOLE, Sharding, Shardings, local
from gradlens_otel.collectors.gradients.clearing import Clearing
from gradlens_otel.collectors.gradients.coordinates import CoordinateSample
from gradlens_otel.collectors.gradients.norms import Norms
from gradlens_otel.collectors.hooks.internals import current_backward, has_peers, is_capturing, unobserved
from gradlens_otel.collectors.model.layout import LayerNames, Layout
from gradlens_otel.collectors.model.optimizers import OptimizerMask
from gradlens_otel.collectors.model.scaler import Scale, ScalerFinder
from gradlens_otel.collectors.signals.weights import WeightNorms, is_plain
from gradlens_otel.guard import Guard
from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.records import Floats

_gradient_of = attrgetter("grad")


class Selection(NamedTuple):
    """Which parameters had a gradient. The same object serves for as long as that stays the same."""

    names: LayerNames
    present: NDArray[np.bool_]
    trainable: NDArray[np.bool_]


@dataclass(slots=True)
class Reading:
    """The gradients at the end of one backward pass."""

    selection: Selection
    norms: Gathered  # of the parameters that have a gradient, still scaled
    direction: Floats | None  # a fixed sample of coordinates
    fired: list[int]  # positions, in the order that backward reached them
    scale: Scale | None
    unknown_scale: bool
    spread: Sharding
    number: int  # counts the readings
    weights: WeightNorms | None = None  # on a device
    kept: float | Floats = 0.0  # above 0 if it was added to the last update's gradient


class Part(NamedTuple):
    """A reading, committed for some of the parameters."""

    reading: Reading
    mask: NDArray[np.bool_] | None  # None for all
    optimizer: int | None  # the id of the one that applied it

    def divisor(self) -> float:
        scale = self.reading.scale
        if scale is None:
            return 1.0
        unscaled = bool(scale.unscaled) if self.optimizer is None else self.optimizer in scale.unscaled
        return 1.0 if unscaled else settle(scale.factor)


class Gradients:
    """`spill` takes a gradient that the next one would otherwise overwrite before `log()` is called."""

    def __init__(
        self, copier: HostCopier, scaler: ScalerFinder, guard: Guard, spill: Callable[[list[Part]], None]
    ) -> None:
        self.spreads = Shardings()
        self.clearing = Clearing(copier, guard)
        self._smallest = 0  # the position of the parameter that `clearing` follows
        self._has_optimizer = False
        self._readings = 0
        self._copier = copier
        self._scaler = scaler
        self._guard = guard
        self._spill = spill
        self._norms = Norms(copier)
        self.pending: Reading | None = None
        self._parts: list[Part] = []
        self._key: object = None
        self._selection: Selection | None = None
        self._probe: CoordinateSample | None = None
        # On a device, NaN is known only after the update has spread it to every weight. So there, the calls
        # that read the gradients read the weights too.
        self._weights: list[Tensor] = []
        self._weight_positions: list[int] = []
        self._inside_backward = -1  # the backward pass during which an optimizer stepped

    @unobserved
    def read(self, layout: Layout, fired: list[int], by_hand: bool) -> Reading | None:
        before, self.pending = self.pending, None
        distributed = has_peers()
        if distributed:
            self.spreads.follow(layout)
            if not by_hand and self.spreads.is_unsynced():
                return None
        if self._inside_backward == current_backward() != -1:
            return self._unreadable("optimizer_in_backward", "the optimizer steps inside backward()")
        gradients = list(map(_gradient_of, layout.parameters))
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return self._unreadable("no_gradients", "no parameter has a .grad at the end of backward()")
        spread = WHOLE
        if distributed:
            spread, present = self.spreads.of(layout, gradients, by_hand), list(map(local, present))
        if not copiers.on_host(present[0]):
            if is_capturing():
                return self._unreadable("cuda_graph", "backward() is in a CUDA graph; call read_gradients()")
            if not is_readable(present[0]):
                return self._unreadable("device", f"tensors on {present[0].device} cannot be read")
        self._scaler.search()
        selection = self._select(layout, gradients, present)
        norms = self._norms(present + self._weights)
        direction, scale = self._direction(present), self._scaler.scale()
        if before is not None and _was_skipped(before, scale, self._parts):
            self._spill([Part(before, None, None)])
        self._readings += 1
        ambiguous = self._scaler.ambiguous
        self.pending = Reading(selection, norms, direction, fired, scale, ambiguous, spread, self._readings)
        self.pending.kept = self.clearing.kept(layout.parameters[self._smallest])
        if self._weights:
            rest = Gathered(norms.size, norms.pieces, False, slice(len(present), None))
            trainable = [True] * len(self._weights)
            self.pending.weights = WeightNorms(layout.names, self._weight_positions, trainable, rest)
        if self._guard.reason and spread.doubt is None:
            self._guard.available()
        return self.pending

    def stepped(self, optimizer: object, share: OptimizerMask) -> None:
        if (task := current_backward()) != -1:
            self._inside_backward, self.pending = task, None
            return
        reading = self.pending
        self.clearing.updated = self._has_optimizer = True
        if self._scaler.confirm(optimizer) and reading is not None:
            scale = self._scaler.scale()
            reading.scale = scale and scale._replace(unscaled=frozenset())
            reading.unknown_scale = False
        if reading is None or len(share.mask) != len(reading.selection.present):
            return
        for part in self._parts:
            if part.mask is None or len(part.mask) != len(share.mask) or (part.mask & share.mask).any():
                if part.reading is reading:
                    return  # a wrapper or subclass, reporting the same step again
                self._spill(self._parts)
                self._parts = []
                break
        self._parts.append(Part(reading, None if share.whole else share.mask, id(optimizer)))

    def finish(self) -> list[Part]:
        """End the step, and give its gradient."""
        parts, pending = self._parts, self.pending
        self._parts, self.pending = [], None
        self.clearing.updated |= not self._has_optimizer
        if pending is None:
            return parts
        if not parts:
            return [Part(pending, None, None)]
        if parts[0].mask is not None and parts[0].reading.selection.names is pending.selection.names:
            # What no optimizer applied still belongs to the model's gradient, unless it is left from earlier.
            rest = np.zeros(len(parts[0].mask), bool)
            rest[pending.fired] = True
            for part in parts:
                rest &= False if part.mask is None else ~part.mask
            if rest.any():
                parts.append(Part(pending, rest, None))
        elif parts[0].reading is not pending and _was_skipped(pending, self._scaler.scale(), parts):
            self._spill(parts)
            return [Part(pending, None, None)]
        return parts

    @unobserved
    def total(self) -> float | Tensor:
        """The norm of this rank's gradients, as they were at the last reading."""
        return self._norms.total()

    def forget(self) -> None:
        """The gradients have moved on from the last reading, and cannot be read again."""
        self.pending = None

    def is_scaled(self) -> bool:
        return self._scaler.scale() is not None

    def is_unscaled(self) -> bool:
        scale = self._scaler.scale()
        return scale is not None and bool(scale.unscaled)

    def release(self) -> None:
        self._probe = self._scaler.scaler = None
        self._weights = []

    def _unreadable(self, reason: str, why: str) -> Reading | None:
        self._guard.unavailable(reason, f"gradient figures are absent: {why}.")
        return None

    def _select(self, layout: Layout, gradients: list[Tensor | None], present: list[Tensor]) -> Selection:
        key: object = (layout.names, present[0].device)
        if len(present) < len(gradients):
            key = (
                key,
                [
                    p.requires_grad if g is None else None
                    for p, g in zip(layout.parameters, gradients, strict=True)
                ],
            )
        if key != self._key or self._selection is None:
            has_gradient = np.array([gradient is not None for gradient in gradients])
            trainable = np.array([parameter.requires_grad for parameter in layout.parameters])
            self._key, self._selection = None, Selection(layout.names, has_gradient, trainable)
            self._smallest = min(
                np.flatnonzero(has_gradient).tolist(), key=lambda i: layout.parameters[i].numel()
            )
            self.clearing.stop()
            self._probe = CoordinateSample(present, self._copier)
            self._weight_positions = [i for i, one in enumerate(layout.parameters) if _is_read_too(one)]
            self._weights = [layout.parameters[position] for position in self._weight_positions]
            self._norms = Norms(self._copier, extra=len(self._weights))
            self._key = key
        return self._selection

    def _direction(self, present: list[Tensor]) -> Floats | None:
        if self._probe is None:
            return None
        try:
            return self._probe(present)
        except (RuntimeError, IndexError) as error:
            pass_on_interrupt(error)
            self._key = None
            return None


def gradients_of(layout: Layout) -> list[Tensor]:
    return [gradient for gradient in map(_gradient_of, layout.parameters) if gradient is not None]


def _is_read_too(parameter: Tensor) -> bool:
    """A sparse gradient's table may be vast, and is left out."""
    gradient = parameter.grad
    dense = gradient is not None and not gradient.is_sparse
    return dense and parameter.requires_grad and not copiers.on_host(parameter) and is_plain(parameter)


def _was_skipped(reading: Reading, now: Scale | None, parts: list[Part]) -> bool:
    """Whether the scaler has moved on from a reading that no optimizer applied."""
    if reading.scale is None or now is None or reading.scale.updates == now.updates:
        return False
    return not any(part.reading is reading for part in parts)
