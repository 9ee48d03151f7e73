"""Judges each update's gradient, and leaves out the bad ones."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.collectors.gradients.collector import GradientCollector
from gradlens_otel.collectors.gradients.reading import AppliedGradient, Reading, Selection
from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.protection import leaving_out, ranks
from gradlens_otel.protection.kept import Buffers
from gradlens_otel.protection.outliers import STREAK, Outliers, Ruling
from gradlens_otel.protection.reach import Writes
from gradlens_otel.records import Floats
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes
from gradlens_otel.torch_access.model.optimizers import parameters_of


@dataclass
class _Past:
    """Of one optimizer."""

    outliers: Outliers = field(default_factory=Outliers)
    writes: Writes = field(default_factory=Writes)
    reached: Any = None  # which parameters have ever had a gradient
    selection: Selection | None = None  # the last that went into those
    square: float | None = None  # of its last update in this step

    def follow(self, selection: Selection, reached: Any) -> None:
        """A layer's first gradient, as after unfreezing, may rightly dwarf all that came before."""
        known = self.reached is not None and len(self.reached) == len(reached)
        if known and (reached > self.reached).any():
            self.outliers = Outliers()
        self.selection, self.reached = selection, (reached | self.reached if known else reached)


class Skipper:
    """For a fused optimizer on a device, the host only sets the limit, and hears later what the device ruled."""

    def __init__(
        self, context: CollectorContext, gradients: GradientCollector, cap: float, anew: Callable[[], None]
    ) -> None:
        """`anew` is called, on every rank, when the past is no longer a measure and must not come back."""
        self.optimizers: WeakKeyDictionary[Optimizer, _Past] = WeakKeyDictionary()
        self.buffers = Buffers()
        self.rulings: list[Floats] = []  # of this step
        self.loose = self.planned = False
        self.rows = 0  # of the passes since the last update, if they are known
        self.lasting = False  # a streak has reached its limit
        self.apart = False  # the ranks do not share one gradient, so they may not share their steps either
        self._gradients, self._cap, self._anew = gradients, cap, anew
        self._copier, self._tracker, self._scaler = context.copier, context.tracker, context.scaler
        self._guard = context.health.guard("protection")
        self._unheard: deque[tuple[int, Floats, _Past]] = deque()  # each with the copier's ticket
        self._finish: leaving_out.Finish | None = None
        self._names: object = None  # of the layout, once a step with an update has ended

    def decide(self, optimizer: Optimizer) -> str | None:
        """Gives the reason, on every rank, if an update had to be left out and could not be."""
        if (reading := self._guard(self._gradients.pending)) is not None:
            self.apart = reading.sharding.unknown_reason is not None
        if self.apart:
            self._say_unknown()
            return None
        rewritten = bool(self._guard(self._notice_changes, optimizer))
        past = self.optimizers.get(optimizer) or self.optimizers.setdefault(optimizer, _Past())
        square = self._guard(self._own_square, optimizer, reading, past)
        self.hear()
        planned, self.planned = self.planned, False
        if planned:
            self._start_again()
        elif rewritten:
            past.outliers.in_doubt = True
            self._anew()
        flags = (past.outliers.streak >= STREAK, square is None, planned, hasattr(optimizer, "found_inf"))
        (limit, usual), leeway = past.outliers.bounds(self.loose), past.outliers.leeway(self.rows)
        own = [limit * leeway, usual, *map(float, (*flags, rewritten)), leeway]
        if isinstance(square, Tensor):
            return self._guard(self._rule_on_device, optimizer, square, own, past)
        ruling = Ruling(*ranks.mean([square or 0.0, *own], self._tracker.layout))
        if ruling.skips and not self._leave_out(optimizer):
            return f"there is no room to undo an update of {type(optimizer).__name__}"
        self.rulings.append(np.array(ruling))
        self._note(ruling, past)
        if ruling.skips or ruling.not_finite:
            self._guard(self.buffers.restore if ruling.skips else self.buffers.mend)
        return None

    def finish(self, optimizer: Optimizer | None) -> None:
        """Call when the optimizer's step is over, whether it has returned or raised."""
        finish, self._finish = self._finish, None
        if finish is not None:
            self._guard(finish)
        if optimizer is not None and (past := self.optimizers.get(optimizer)) is not None:
            self._guard(past.writes.after_update, optimizer)

    def hear(self) -> None:
        """Take in the rulings that have landed."""
        if self._unheard:
            self._copier.land()
        while self._unheard and self._unheard[0][0] <= self._copier.landed:
            _, values, past = self._unheard.popleft()
            self._note(Ruling(*values.tolist()), past)

    def norm(self) -> float | None:
        """Of this step's gradient, as far as it has been heard of."""
        squares = [one.square for one in self.optimizers.values() if one.square is not None]
        return math.sqrt(sum(squares)) if squares else None

    def was_replaced(self) -> bool:
        """Whether the program has put other weights in place, which the next update will notice."""
        return any(past.writes.are_news(optimizer) for optimizer, past in self.optimizers.items())

    def end_streaks(self) -> None:
        for past in self.optimizers.values():
            past.outliers.streak = 0

    def end_step(self) -> None:
        if self.rulings:
            self._names = self._tracker.layout.names
        else:
            self._guard(self.buffers.mend)
        if self.rulings or self._names is None or self.apart:  # not between the passes of one update
            self._guard(self.buffers.keep, self._tracker.layout)
        self.rulings, self.lasting = [], False
        for past in self.optimizers.values():
            past.square = None

    def _notice_changes(self, optimizer: Optimizer) -> bool:
        """True if the program has written to what the optimizer holds."""
        past = self.optimizers.get(optimizer)
        written = past is not None and past.writes.are_news(optimizer, updating=True)
        if self._names is None:
            return False
        if (built := not past or self._names is not self._tracker.layout.names) or written:
            self.planned, self.buffers = self.planned or built, Buffers()
        return written

    def _start_again(self) -> None:
        for past in self.optimizers.values():
            past.outliers = Outliers()
        self._anew()

    def _note(self, ruling: Ruling, past: _Past) -> None:
        if ruling.planned:
            self._start_again()
        elif ruling.rewritten:
            self._anew()
            past.outliers = past.outliers if past.outliers.still_hold(ruling) else Outliers()
            past.outliers.in_doubt = False
        if ruling.unknown:
            return self._say_unknown()
        past.outliers.note(ruling)
        past.square = None if ruling.not_finite else ruling.square
        self.lasting |= past.outliers.streak == STREAK and bool(ruling.skips)
        return None

    def _say_unknown(self) -> None:
        self._guard.status.say_once(
            "unknown", "protect lets an update pass, since its gradient is not known."
        )

    def _leave_out(self, optimizer: Optimizer) -> bool:
        if leaving_out.is_torchs(optimizer):
            self._finish = self._guard(leaving_out.by_hiding, optimizer)
        else:
            self._finish = self._guard(leaving_out.by_undoing, optimizer, self._cap)
        if failed := ranks.most([float(self._finish is None)], self._tracker.layout)[0]:
            self.finish(None)
        return not failed

    @no_grad_no_modes
    def _rule_on_device(self, optimizer: Optimizer, square: Tensor, own: list[float], past: _Past) -> None:
        shared = ranks.mean_on_device(torch.cat([square.reshape(1), _beside(square, own)]))
        ruling, scaled = Ruling(*shared.unbind()), hasattr(optimizer, "found_inf")
        self._finish = leaving_out.by_flag(optimizer, skips := ruling.skips)
        self.rulings.append(values := self._copier.fetch(shared))
        self._unheard.append((self._copier.sent, values, past))
        self.buffers.restore(skips)
        if scaled:
            self.buffers.mend(ruling.not_finite)

    def _own_square(
        self, optimizer: Optimizer, reading: Reading | None, past: _Past
    ) -> float | Tensor | None:
        """The mean of this over all ranks is the square of the norm, unscaled and before clipping."""
        layout = self._tracker.layout
        if reading is None or reading.unknown_scale or reading.selection.names is not layout.names:
            return None
        if (sharding := reading.sharding).partials or sharding.unknown:
            return None
        weights, present = np.zeros(len(layout.parameters)), reading.selection.present
        held = map(id, parameters_of(optimizer))
        weights[[layout.positions[one] for one in held if one in layout.positions]] = 1
        if reading.selection is not past.selection:
            past.follow(reading.selection, present & (weights > 0))
        if sharding.ranks:
            weights *= len(sharding.ranks) * (1 if sharding.shares is None else sharding.shares)
        weights = weights[present]
        if (groups := self._gradients.pending_on_devices()) and leaving_out.takes_a_flag(optimizer):
            scaled = reading.scale is not None and id(optimizer) not in reading.scale.unscaled
            return _square_on_device(groups, weights, self._scaler.factor() if scaled else None)
        ranks.wait_for_device(self._copier)
        with np.errstate(all="ignore"):
            divisor = AppliedGradient(reading, None, id(optimizer)).divisor()
            return float(np.square(reading.norms.values()[weights > 0] / divisor) @ weights[weights > 0])


@no_grad_no_modes
def _square_on_device(
    groups: list[tuple[list[int], Tensor]], weights: Floats, scale: Tensor | None
) -> Tensor:
    norms = torch.cat([some.to(groups[0][1]) for _, some in groups])
    shares = _beside(norms, weights[[place for places, _ in groups for place in places]].tolist())
    if scale is not None:
        norms = norms / scale.to(norms.device)
    return torch.where(shares > 0, norms.square() * shares, 0.0).sum()


def _beside(tensor: Tensor, values: list[float]) -> Tensor:
    """Making them on the device at once would wait for it."""
    return torch.tensor(values, dtype=tensor.dtype, device="cpu").to(tensor.device, non_blocking=True)
