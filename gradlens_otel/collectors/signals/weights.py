"""Weight norms, and the real change that one step makes to a fixed sample of coordinates."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradlens_otel.collectors.copier import Gathered, HostCopier, is_readable
from gradlens_otel.collectors.gradients.norms import Norms, flat
from gradlens_otel.collectors.hooks.internals import is_capturing, unobserved
from gradlens_otel.collectors.model.layout import LayerNames, Layout
from gradlens_otel.records import Floats, Layers

# The copy takes at most this much, and this share of the model on top. Smaller models are copied whole.
_COPY_BYTES = 24 << 20
_COPY_SHARE = 0.005


class WeightNorms(NamedTuple):
    names: LayerNames
    positions: list[int]  # of the parameters that could be read
    trainable: list[bool]
    norms: Gathered

    def squares(self) -> Floats:
        squares = np.zeros(len(self.names.parameters))
        squares[self.positions] = np.square(self.norms.values())
        return squares

    def figures(self) -> Layers:
        return _layers(self.names, self.positions, np.sqrt(self.names.by_layer(self.squares())))

    def first_nonfinite(self) -> str | None:
        """Frozen parameters are left out: some hold infinite masks on purpose."""
        bad = np.flatnonzero(~np.isfinite(self.norms.values()) & np.array(self.trainable, bool))
        return self.names.layers[self.names.owners[self.positions[bad[0]]]] if len(bad) else None


class Update(NamedTuple):
    before: WeightNorms
    changes: list[tuple[list[int], list[float], Gathered]]  # positions, 1 / share sampled, the sample's norm

    def figures(self) -> Layers:
        names = self.before.names
        change, weight = np.zeros((2, len(names.parameters)))
        positions = [position for group, _, _ in self.changes for position in group]
        for group, factors, norms in self.changes:
            change[group] = np.square(norms.values()) * factors
        weight[positions] = self.before.squares()[positions]
        ratios = np.sqrt(names.by_layer(change) / names.by_layer(weight))
        return _layers(names, [p for p in positions if np.isfinite(ratios[names.owners[p]])], ratios)


def _layers(names: LayerNames, positions: list[int], values: Floats) -> Layers:
    places = np.unique(names.owners[positions])
    return Layers(tuple(names.layers[place] for place in places), values[places])


class Weights:
    """`hold` before an update, `compare` after each optimizer's step, and `finish` for the result."""

    def __init__(self, copier: HostCopier) -> None:
        self._copier = copier
        self._held: dict[
            int, tuple[Tensor, int, Tensor, object]
        ] = {}  # by position: parameter, stride, copy, form
        self._update: Update | None = None
        self._norms = Norms(copier)

    @property
    def holding(self) -> bool:
        return self._update is not None

    @property
    def compared(self) -> bool:
        return self._update is not None and bool(self._update.changes)

    @unobserved
    def norms(self, layout: Layout) -> WeightNorms | None:
        if is_capturing():
            return None
        positions = [i for i, parameter in enumerate(layout.parameters) if is_plain(parameter)]
        parameters = [layout.parameters[position] for position in positions]
        norms = self._norms(parameters)
        return WeightNorms(layout.names, positions, [p.requires_grad for p in parameters], norms)

    @unobserved
    def hold(self, layout: Layout, before: WeightNorms) -> None:
        trainable = {p: layout.parameters[p] for p in before.positions if layout.parameters[p].requires_grad}
        limit = _bytes_for_each([parameter.nbytes for parameter in trainable.values()])
        self._held, self._update = {}, Update(before, [])
        for position, parameter in trainable.items():
            stride = _stride(parameter, limit)
            self._held[position] = (
                parameter,
                stride,
                _sample(parameter, stride).clone(),
                form_of(parameter),
            )

    @unobserved
    def compare(self, mask: NDArray[np.bool_]) -> None:
        if self._update is None or len(mask) != len(self._update.before.names.parameters):
            return
        if is_capturing():
            return self.discard()
        held = {position: self._held.pop(position) for position in list(self._held) if mask[position]}
        positions, factors, changes = [], [], []
        for position, (parameter, stride, copy, form) in held.items():
            if form != form_of(parameter):
                continue
            positions.append(position)
            changes.append(copy.sub_(_sample(parameter, stride)))
            factors.append(parameter.numel() / copy.numel())
        if positions:
            self._update.changes.append((positions, factors, Norms(self._copier)(changes)))

    def finish(self, trained: NDArray[np.bool_]) -> Update | None:
        """`trained` marks the parameters of known optimizers. One that had no turn says nothing of them."""
        self.compare(~trained)
        update = self._update
        self.discard()
        return update

    def discard(self) -> None:
        self._held, self._update = {}, None


def form_of(parameter: Tensor) -> object:
    """Once this has changed, a copy from before no longer lines up with the parameter."""
    return parameter.shape, parameter.stride(), parameter.dtype, parameter.device


def is_plain(parameter: Tensor) -> bool:
    if is_lazy(parameter) or type(parameter.data) is not Tensor or parameter.layout is not torch.strided:
        return False
    floating = parameter.is_floating_point() or parameter.is_complex()
    return floating and parameter.element_size() > 1 and parameter.numel() > 0 and is_readable(parameter)


def _bytes_for_each(sizes: list[int]) -> float:
    """The largest size to which tensors can be cut so that all fit the budget."""
    budget = _COPY_BYTES + _COPY_SHARE * sum(sizes)
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > budget:
            return budget / (len(sizes) - done)
        budget -= size
    return math.inf


def _stride(parameter: Tensor, limit: float) -> int:
    """Coprime to the size, so that the sample meets every row and column alike."""
    stride = max(1, math.ceil(parameter.nbytes / limit))
    while math.gcd(stride, parameter.numel()) != 1:
        stride += 1
    return stride


def _sample(parameter: Tensor, stride: int) -> Tensor:
    return parameter.detach() if stride == 1 else flat(parameter.detach())[::stride]
