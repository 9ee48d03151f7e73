"""A step's gradient as plain figures: unscaled, and put together from its optimizers' parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.collectors.gradients.reading import AppliedGradient, Reading, Selection
from gradlens_otel.records import Floats


@dataclass(slots=True)
class Gradient:
    selection: Selection
    squares: Floats  # of each parameter's norm; 0 where it has no gradient
    reading: Reading  # the last that went into it
    updated: bool  # an optimizer applied it
    whole: bool  # it is the model's gradient, and not just this rank's own
    unapplied: NDArray[np.bool_] | None = None  # the parameters that an update left out, if any
    lacking: bool = False  # some layers' norms are not known, and so neither is the whole one
    partials: dict[int, Floats] = field(default_factory=dict)  # by position; see `PartialGradient`

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.squares).all())

    def first_bad(self) -> int:
        """Of the parameters whose gradient is not finite, the one that backward reached first."""
        bad = ~np.isfinite(self.squares)
        return next((position for position in self.reading.fired if bad[position]), int(bad.argmax()))


def assemble(parts: Sequence[AppliedGradient]) -> Gradient | None:
    if not parts:
        return None
    last = parts[-1].reading
    updated = any(part.optimizer is not None for part in parts)
    whole = last.sharding.unknown_reason is None
    if len(parts) == 1 and parts[0].mask is None:
        gradient = Gradient(last.selection, _squares(parts[0]), last, updated, whole)
        return gradient if last.partials is None else _with_partials(gradient, parts)
    names = last.selection.names
    squares = np.zeros(len(names.parameters))
    present: NDArray[np.bool_] = np.zeros(len(squares), bool)
    for part in parts:
        if part.reading.selection.names is names:  # otherwise the model was changed within the step
            mask = part.reading.selection.present & (True if part.mask is None else part.mask)
            squares[mask] = _squares(part)[mask]
            present |= mask
    selection = last.selection
    if not np.array_equal(present, selection.present):
        selection = selection._replace(present=present)
    unapplied = parts[-1].mask if parts[-1].optimizer is None else None
    return _with_partials(Gradient(selection, squares, last, updated, whole, unapplied), parts)


def _with_partials(gradient: Gradient, parts: Sequence[AppliedGradient]) -> Gradient:
    for part in parts:
        reading, start = part.reading, 0
        if reading.partials is not None and reading.selection.names is gradient.selection.names:
            for position, _, size in reading.sharding.partials:
                if part.mask is None or part.mask[position]:
                    gradient.partials[position] = reading.partials[start : start + size] / part.divisor()
                start += size
    return gradient


def _squares(part: AppliedGradient) -> Floats:
    norms, present = part.reading.norms.values(), part.reading.selection.present
    if (divisor := part.divisor()) != 1.0:
        norms = norms / divisor
    if len(norms) == len(present):
        return norms * norms
    squares = np.zeros(len(present))
    squares[present] = norms * norms
    return squares
