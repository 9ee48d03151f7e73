"""One read of every parameter's gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradlens_otel.collectors.finite_check import FiniteCheck, is_plain
from gradlens_otel.collectors.gradients.clearing import Clearing
from gradlens_otel.collectors.gradients.coordinates import CoordinateSample
from gradlens_otel.collectors.gradients.norms import Norms
from gradlens_otel.loop.engines.pieces import LocalGradients, Sharding
from gradlens_otel.records import Floats, Origin
from gradlens_otel.tensors import is_present
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.copier import Gathered, HostCopier, settle
from gradlens_otel.torch_access.model.layout import LayerNames, Layout
from gradlens_otel.torch_access.model.scaler import Scale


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
    coordinates: Floats | None
    fired: list[int]  # positions, in the order that backward reached them
    sharding: Sharding
    number: int  # counts the readings
    kept: float | Floats  # above 0 if it was added to the last update's gradient
    scale: Scale | None = None
    unknown_scale: bool = False
    held: NDArray[np.bool_] | None = None  # the parameters of which this rank has a piece, unless that is all
    partials: Floats | None = None  # the elements of the sharding's, end to end


@dataclass(slots=True)
class AppliedGradient:
    """A reading, committed for some of the parameters."""

    reading: Reading
    mask: NDArray[np.bool_] | None = None  # None for all
    optimizer: int | None = None  # the id of the one that applied it
    discarded: bool = False  # the loop threw it away, which is news only if it was not finite

    def divisor(self) -> float:
        scale = self.reading.scale
        if scale is None:
            return 1.0
        unscaled = bool(scale.unscaled) if self.optimizer is None else self.optimizer in scale.unscaled
        return 1.0 if unscaled else settle(scale.factor)


class GradientReader:
    """Its `weights` are those on a device, which can be read before the update spreads a NaN to all of them."""

    def __init__(self, copier: HostCopier, clearing: Clearing) -> None:
        self.norms = Norms(copier)
        self.clearing = clearing
        self._copier = copier
        self.readings = 0
        self.release()

    def release(self) -> None:
        self._key: object = None
        self._coordinates: CoordinateSample | None = None
        self.weights: list[Tensor] = []

    def read(self, layout: Layout, gradients: LocalGradients, fired: list[int], follows: bool) -> Reading:
        """Only if it `follows` the step before's, its direction tells how the gradient turns."""
        tensors = gradients.tensors
        present: list[Tensor] = list(filter(is_present, tensors))  # type: ignore[arg-type]
        key: object = (layout.names, present[0].device)
        if len(present) < len(tensors):
            pairs = zip(layout.parameters, tensors, strict=True)
            key = (key, [p.requires_grad if g is None else None for p, g in pairs])
        if key != self._key or self._coordinates is None or self._coordinates.outdated:
            self._select(layout, tensors, present)
            self._key = key
        assert self._coordinates is not None
        norms, self.readings = self.norms(present), self.readings + 1
        kept = self.clearing.kept(layout.parameters[self._smallest])
        coordinates = self._coordinates(present) if follows else None
        reading = Reading(self._selection, norms, coordinates, fired, gradients.sharding, self.readings, kept)
        if gradients.sharding.ranks:
            reading.held = self._held
            if terms := [tensors[one.position] for one in gradients.sharding.partials]:
                reading.partials = self._copier.fetch(torch.cat([one.flatten() for one in terms]))  # type: ignore[union-attr]
        return reading

    def read_weights(self) -> FiniteCheck:
        return FiniteCheck(self._origins, self._weight_norms(self.weights))

    def _select(self, layout: Layout, tensors: list[Tensor | None], present: list[Tensor]) -> None:
        self._key, names, parameters = None, layout.names, layout.parameters
        has_gradient = np.array(list(map(is_present, tensors)))
        self._selection = Selection(names, has_gradient, np.array([one.requires_grad for one in parameters]))
        held = np.array([one is None or one.numel() > 0 for one in tensors])
        self._held = None if held.all() else held
        self._smallest: int = min(np.flatnonzero(has_gradient).tolist(), key=lambda i: parameters[i].numel())
        self.clearing.stop()
        self._coordinates = CoordinateSample(present, self._copier)
        too = [i for i, pair in enumerate(zip(parameters, tensors, strict=True)) if _is_read_too(*pair)]
        self.weights = [parameters[position] for position in too]
        self._origins = [Origin("weight", names.layers[names.owners[position]]) for position in too]
        self.norms, self._weight_norms = Norms(self._copier), Norms(self._copier)


def _is_read_too(parameter: Tensor, gradient: Tensor | None) -> bool:
    """A sparse gradient's table may be vast, and is left out."""
    dense = gradient is not None and not gradient.is_sparse
    return dense and parameter.requires_grad and not copiers.on_host(parameter) and is_plain(parameter)
