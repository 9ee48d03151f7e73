"""Lets the monitor and `clip_grad_norm_` share one read of the gradients.

Clipping cannot use a read from the end of backward, since `.data`, collectives and `unscale_` change a gradient
without a trace. So the monitor's read moves to the clipping instead, once trials have shown that both places
give the same figures.
"""

from collections import deque
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradlens_otel.collectors.copier import Gathered, HostCopier
from gradlens_otel.collectors.engines.plain import gradient_of
from gradlens_otel.collectors.gradients.clipping import are_plain
from gradlens_otel.collectors.gradients.norms import Norms
from gradlens_otel.collectors.gradients.reading import Part, Reading, is_present
from gradlens_otel.collectors.model.layout import Layout
from gradlens_otel.collectors.model.scaler import ScalerFinder

TRIALS = 8  # that must agree in a row
TRIAL_EVERY = 100  # clippings, after that

_version_of = attrgetter("_version")


class _Trial(NamedTuple):
    at_backward: Part
    at_clipping: Gathered
    unscaled: bool  # between the two
    ticket: int


class SharedClipRead:
    def __init__(self, copier: HostCopier, scaler: ScalerFinder) -> None:
        self.clippings = 0
        self.marks: object = None  # of the gradients after the last backward, until they are clipped
        self._owed: list[int] | None = None  # the order of a backward whose gradients are not read yet
        self._copier, self._scaler = copier, scaler
        self._norms = Norms(copier)
        self._agreed = 0
        self._broken = False  # for good, since a read that is put off and then missed costs a step's figures
        self._trials: deque[_Trial] = deque(maxlen=TRIALS)

    def puts_off(self, layout: Layout, fired: list[int], by_hand: bool) -> bool:
        """Call at the end of backward. True if the read can wait for the clipping."""
        self.marks = _marks(layout)[1]
        waits = self._agreed >= TRIALS and self.clippings % TRIAL_EVERY and not by_hand and not self._broken
        self._owed = fired if waits else None
        return bool(waits)

    def forget(self) -> None:
        self._owed = self.marks = None

    def unclipped(self, layout: Layout) -> tuple[list[int] | None, bool]:
        """The step went on with no clipping. Gives what is owed, and whether it can still be read truly."""
        owed, marks = self._owed, self.marks
        self.forget()
        self._agreed = 0 if marks is not None else self._agreed
        readable = owed is None or (self._scaler.scale() is None and marks == _marks(layout)[1])
        self._broken |= not readable
        return owed, readable

    def clipping(self, layout: Layout) -> tuple[list[int] | None, list[Tensor] | None]:
        """What is owed; and the gradients, unless they have visibly changed since backward or are not plain."""
        owed, before, self._owed, self.marks = self._owed, self.marks, None, None
        self.clippings += 1
        present, marks = _marks(layout)
        if before == marks and are_plain(present):
            return owed, present
        self._agreed, self._broken = 0, self._broken or owed is not None
        return owed, None

    def trial(self, reading: Reading | None, present: list[Tensor]) -> float | Tensor:
        """Read for the clipping alone, and hold that against the reading from the end of backward."""
        norms = self._norms(present)
        if reading is None or reading.sharding.doubt or reading.unknown_scale:
            self._agreed = 0
            return self._norms.total()
        scale = self._scaler.scale()
        self._trials.append(_Trial(Part(reading), norms, bool(scale and scale.unscaled), self._copier.sent))
        while self._trials and self._trials[0].ticket <= self._copier.landed:
            trial = self._trials.popleft()
            before, after = trial.at_backward.reading.norms.values(), trial.at_clipping.values()
            if np.isfinite(before).all():
                before = before / trial.at_backward.divisor() if trial.unscaled else before
                same = before.shape == after.shape and np.allclose(after, before, rtol=2e-6, atol=0)
                self._agreed = self._agreed + 1 if same else 0
        return self._norms.total()


def _marks(layout: Layout) -> tuple[list[Tensor], object]:
    present = list(filter(is_present, map(gradient_of, layout.parameters)))
    return present, (list(map(id, present)), sum(map(_version_of, present)))
