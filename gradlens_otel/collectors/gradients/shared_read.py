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
from gradlens_otel.collectors.gradients.clipping import Measured, are_plain
from gradlens_otel.collectors.gradients.norms import Norms
from gradlens_otel.collectors.gradients.reading import Gradients, Part, Reading, gradients_of
from gradlens_otel.collectors.hooks.internals import unobserved
from gradlens_otel.collectors.model.layout import Layout

TRIALS = 8  # that must agree in a row
TRIAL_EVERY = 100  # clippings, after that

_version_of = attrgetter("_version")


class _Trial(NamedTuple):
    at_backward: Part
    at_clipping: Gathered
    unscaled: bool  # between the two
    ticket: int


class SharedClipRead:
    def __init__(self, gradients: Gradients, copier: HostCopier) -> None:
        self.owed: list[int] | None = None  # the order of a backward whose gradients are not read yet
        self._gradients = gradients
        self._copier = copier
        self._norms = Norms(copier)
        self._clippings = 0
        self._agreed = 0
        self._broken = False  # for good, since a read that is put off and then missed costs a step's figures
        self._trials: deque[_Trial] = deque(maxlen=TRIALS)
        self._marks: object = None  # of the gradients after the last backward, until they are clipped

    @property
    def awaiting(self) -> bool:
        return self._marks is not None

    def puts_off(self, layout: Layout, fired: list[int], by_hand: bool) -> bool:
        """Call at the end of backward. True if the read can wait for the clipping."""
        self.owed = self._marks = None
        if self._clippings:
            self._marks = _marks(gradients_of(layout))
            if self._agreed >= TRIALS and self._clippings % TRIAL_EVERY and not by_hand and not self._broken:
                self.owed = fired
        return self.owed is not None

    def unclipped(self, layout: Layout) -> list[int] | None:
        """The step went on with no clipping. Gives what is owed, if it can still be read truly."""
        owed, marks = self.owed, self._marks
        self.owed = self._marks = None
        self._agreed = 0
        if owed is None or (not self._gradients.is_scaled() and marks == _marks(gradients_of(layout))):
            return owed
        self._miss()
        return None

    @unobserved
    def measure(self, layout: Layout) -> Measured | None:
        """Call to clip. None if the gradients have visibly changed since backward, or are not plain tensors."""
        owed, marks = self.owed, self._marks
        self.owed = self._marks = None
        self._clippings += 1
        present = gradients_of(layout)
        if marks != _marks(present) or not are_plain(present):
            self._agreed = 0
            if owed is not None:
                self._miss()
            return None
        if owed is not None and self._gradients.read(layout, owed, by_hand=False) is not None:
            return present, self._gradients.total()
        norms = self._norms(present)
        self._try(self._gradients.pending, norms)
        return present, self._norms.total()

    def _miss(self) -> None:
        self._broken = True
        self._gradients.forget()

    def _try(self, reading: Reading | None, norms: Gathered) -> None:
        if reading is None or reading.spread.doubt or reading.unknown_scale:
            self._agreed = 0
            return
        unscaled = self._gradients.is_unscaled()
        self._trials.append(_Trial(Part(reading, None, None), norms, unscaled, self._copier.sent))
        while self._trials and self._trials[0].ticket <= self._copier.landed:
            trial = self._trials.popleft()
            before, after = trial.at_backward.reading.norms.values(), trial.at_clipping.values()
            if np.isfinite(before).all():
                before = before / trial.at_backward.divisor() if trial.unscaled else before
                same = before.shape == after.shape and np.allclose(after, before, rtol=2e-6, atol=0)
                self._agreed = self._agreed + 1 if same else 0


def _marks(gradients: list[Tensor]) -> object:
    return list(map(id, gradients)), sum(map(_version_of, gradients))
