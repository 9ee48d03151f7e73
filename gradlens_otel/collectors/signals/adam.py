"""Each layer's gradient against Adam's second moment. It is evidence for explanations, and opens no incident."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradlens_otel import catalog
from gradlens_otel.collectors.model.layout import Layout, is_whole
from gradlens_otel.collectors.signals.base import Events, Pending, Round, Signal, Surroundings
from gradlens_otel.records import Floats, Layers, Sample

_COORDINATES = 128  # of each layer's first parameter


class _Piece(NamedTuple):
    layer: str
    size: int
    epsilon: float
    decay: float
    steps: float  # NaN if the count is on a device


class Moments(NamedTuple):
    pieces: list[_Piece]
    gradients: Floats
    moments: Floats
    steps: int  # of the monitor, which stand in for an optimizer's that are on a device

    def write(self, sample: Sample) -> None:
        layers, sizes, *figures = zip(*self.pieces, strict=True)
        epsilon, decay, steps = (np.repeat(one, sizes) for one in figures)
        roots = np.sqrt(
            self.moments / (1 - decay ** np.where(np.isnan(steps), max(self.steps, sample.step), steps))
        )
        used, starts = self.moments > 0, np.cumsum([0, *sizes[:-1]])
        counts = np.add.reduceat(used.astype(float), starts)
        squares = np.add.reduceat(
            np.where(used, np.square(self.gradients / np.maximum(roots, epsilon)), 0), starts
        )
        swamped = np.add.reduceat((used & (roots < epsilon)).astype(float), starts)
        names = tuple(layer for layer, count in zip(layers, counts, strict=True) if count)
        if names:
            sample.layers[catalog.LAYER_ADAM_RATIO.series] = Layers(
                names, np.sqrt(squares / counts)[counts > 0]
            )
            sample.layers[catalog.LAYER_ADAM_EPSILON.series] = Layers(names, (swamped / counts)[counts > 0])


class AdamState(Signal):
    """For the optimizers that keep `exp_avg_sq`, and layers of which this rank holds the whole."""

    name = "optimizer_state"

    def __init__(self, around: Surroundings) -> None:
        self._copier, self._hook, self._optimizers = around.copier, around.hook, around.optimizers
        self._found: list[Pending] = []
        self._steps = 0

    def start(self, round: Round, events: Events) -> None:
        if round.full:
            self._steps, events.optimizer = round.steps + 1, lambda _: self._read()

    def finish(self, layout: Layout) -> Sequence[Pending]:
        found, self._found = self._found, []
        return found

    def discard(self) -> None:
        self._found = []

    def _read(self) -> None:
        layout, optimizer = self._hook.layout, self._optimizers.latest()
        pieces: dict[str, _Piece] = {}
        taken: tuple[list[Tensor], list[Tensor]] = ([], [])
        for group in optimizer.param_groups if optimizer and not self._found else ():
            betas, epsilon = group.get("betas"), group.get("eps")
            for parameter in (
                group["params"]
                if betas and isinstance(betas[-1], float) and isinstance(epsilon, float)
                else ()
            ):
                state, position = optimizer.state.get(parameter, {}), layout.positions.get(id(parameter))  # type: ignore[union-attr]
                if (
                    position is None
                    or (layer := layout.names.layers[layout.names.owners[position]]) in pieces
                ):
                    continue
                pair = (parameter.grad, state.get("exp_avg_sq"))
                if all(_is_readable(one, parameter, taken[0]) for one in pair) and is_whole(parameter):
                    for some, one in zip(taken, pair, strict=True):
                        some.append(one.view(-1)[:: one.numel() // _COORDINATES | 1])
                    steps = state.get("step", np.nan)
                    steps = (
                        float(steps)
                        if not isinstance(steps, Tensor)
                        or (steps.is_cpu
                        and parameter.is_cpu
                        and not self._copier.sent)
                        else np.nan
                    )
                    pieces[layer] = _Piece(layer, len(taken[0][-1]), epsilon, betas[-1], steps)
        if pieces:
            gradients, moments = (self._copier.fetch(torch.cat(some).float()) for some in taken)
            self._found = [Moments(list(pieces.values()), gradients, moments, self._steps)]


def _is_readable(tensor: object, parameter: Tensor, others: list[Tensor]) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or not tensor.is_floating_point():
        return False
    same_place = not others or tensor.device == others[0].device
    return tensor.shape == parameter.shape and tensor.numel() > 0 and tensor.is_contiguous() and same_place
