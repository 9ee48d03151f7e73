"""Figures by layer, and the plain types that all records use."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Facts: TypeAlias = Mapping[str, Any]  # what is known of an incident and is no figure by step

# A metric's series: label values, in the catalogue's order, to the value. An empty label is left out.
Series: TypeAlias = Mapping[tuple[str, ...], float]


class Layers(NamedTuple):
    """A figure for each of some layers, in model order.

    While the set of layers stays the same, `names` is usually the same object from step to step.
    """

    names: tuple[str, ...]
    values: Floats

    @classmethod
    def of(cls, values: Mapping[str, float]) -> "Layers":
        return cls(tuple(values), np.array(list(values.values()), float))

    def as_dict(self) -> dict[str, float]:
        return dict(zip(self.names, self.values.tolist(), strict=True))


def named(layer: str) -> str:
    """A Sequential's layers are numbered, and a bare number would not read as one."""
    return f"layer {layer}" if layer[:1].isdigit() else layer


def total_of(losses: Mapping[str, float]) -> float:
    """The one that is called the total, or else their sum. It is finite only if they all are."""
    everything = sum(losses.values())
    stated = (value for name, value in losses.items() if name.lower() in ("loss", "total", "total_loss"))
    return next(stated, everything) if math.isfinite(everything) else everything
