"""Each layer's gradient against Adam's second moment. It is evidence for explanations, and opens no incident."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradlens_otel import catalog
from gradlens_otel.collectors.signals.base import CollectorContext, Events, Pending, Round, Signal
from gradlens_otel.records import Floats, Layers, Sample
from gradlens_otel.torch_access.model.layout import Layout, is_whole

_COORDINATES = 128  # of each layer's first parameter


class _Piece(NamedTuple):
    layer: str
    size: int
    epsilon: float
    decay: float


class Moments(NamedTuple):
    pieces: list[_Piece]
    gradients: Floats
    moments: Floats
    steps: Floats

    def write(self, sample: Sample) -> None:
        layers, sizes, *figures = zip(*self.pieces, strict=True)
        epsilon, decay, steps = (np.repeat(one, sizes) for one in np.array([*figures, self.steps]))
        roots = np.sqrt(self.moments / (1 - decay**steps))
        used, starts = self.moments > 0, np.cumsum([0, *sizes[:-1]])
        counts = np.add.reduceat(used.astype(float), starts)
        ratios = np.where(used, np.square(self.gradients / np.maximum(roots, epsilon)), 0)
        squares = np.add.reduceat(ratios, starts)
        swamped = np.add.reduceat((used & (roots < epsilon)).astype(float), starts)
        names = tuple(layer for layer, count in zip(layers, counts, strict=True) if count)
        if names:
            rms = np.sqrt(squares / counts)
            sample.layers[catalog.LAYER_ADAM_RATIO.series] = Layers(names, rms[counts > 0])
            sample.layers[catalog.LAYER_ADAM_EPSILON.series] = Layers(names, (swamped / counts)[counts > 0])


class AdamState(Signal):
    """For the optimizers that keep `exp_avg_sq`, and layers of which this rank holds the whole."""

    name = "optimizer_state"

    def __init__(self, context: CollectorContext) -> None:
        self._copier, self._tracker = context.copier, context.tracker
        self._found: list[Pending] = []

    def start(self, round: Round, events: Events) -> None:
        """A round is followed a step later, so that no one step makes all the launches."""
        if round.steps >= self.due:
            self.due, events.optimizer = np.inf, lambda _: self._read()
        if round.full:
            self.due = round.steps + 1

    def finish(self, layout: Layout) -> Sequence[Pending]:
        found, self._found = self._found, []
        return found

    def discard(self) -> None:
        self._found = []

    def _read(self) -> None:
        layout, optimizer = self._tracker.hook.layout, self._tracker.optimizers.latest()
        pieces: dict[str, _Piece] = {}
        taken: tuple[list[Tensor], list[Tensor]] = ([], [])
        counts: list[Tensor] = []
        if optimizer is None or self._found:
            return
        for group in optimizer.param_groups:
            decay, epsilon = (group.get("betas") or [None])[-1], group.get("eps")
            if not (isinstance(decay, float) and isinstance(epsilon, float)):
                continue
            for parameter in group["params"]:
                if (position := layout.positions.get(id(parameter))) is None:
                    continue
                layer = layout.names.layers[layout.names.owners[position]]
                state = optimizer.state.get(parameter, {})
                pair: Any = (parameter.grad, state.get("exp_avg_sq"))
                if layer in pieces or False in [_is_readable(one, parameter, taken[0]) for one in pair]:
                    continue
                count = torch.as_tensor(state.get("step", 0))
                if "step" not in state or count.ndim or (counts and count.device != counts[0].device):
                    continue
                for some, one in zip(taken, pair, strict=True):
                    size, stride = min(_COORDINATES, one.numel()), max(1, one.numel() // _COORDINATES - 1 | 1)
                    some.append(one.as_strided((size,), (stride,)))
                counts.append(count)
                pieces[layer] = _Piece(layer, len(taken[0][-1]), epsilon, decay)
        if pieces:
            gradients, moments = (self._copier.fetch(torch.cat(some).float()) for some in taken)
            steps = self._copier.fetch(torch.stack(counts).float())
            self._found = [Moments(list(pieces.values()), gradients, moments, steps)]


def _is_readable(tensor: object, parameter: Tensor, others: list[Tensor]) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or not tensor.is_floating_point():
        return False
    same_place = not others or tensor.device == others[0].device
    alike = tensor.shape == parameter.shape and tensor.numel() > 0
    return alike and tensor.is_contiguous() and same_place and is_whole(parameter)
