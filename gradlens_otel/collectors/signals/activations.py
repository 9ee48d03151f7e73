"""Statistics of layers' inputs and outputs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from gradlens_otel import catalog
from gradlens_otel.collectors.gradients.norms import ROW
from gradlens_otel.collectors.signals.base import (
    EXTREMES,
    NORMS,
    ZEROS,
    CollectorContext,
    Events,
    Pending,
    Round,
    Signal,
)
from gradlens_otel.collectors.signals.chunked import count, extremes, measurable
from gradlens_otel.records import Layers, Origin, Sample
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.copier import Gathered
from gradlens_otel.torch_access.model.layout import Layout

_SATURATED = 0.99  # of the way from the middle of the range to either end


class ActivationSample(NamedTuple):
    """A module that is called several times in a step gets the figure over all its calls."""

    entries: list[tuple[str, str, int]]  # what was measured, in which layer, over how many elements
    values: Gathered

    def write(self, sample: Sample) -> None:
        sums: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        sizes: defaultdict[tuple[str, str], int] = defaultdict(int)
        largest: dict[str, float] = {}
        for (what, layer, size), value in zip(self.entries, self.values.values().tolist(), strict=True):
            if what in ("extreme", "raw_input"):
                if sample.origin is None and not np.isfinite(value):
                    sample.origin = Origin("forward" if what == "extreme" else "input", layer)
                if what == "extreme":
                    largest[layer] = float(np.maximum(largest.get(layer, 0.0), abs(value)))
            else:
                sums[what][layer] += value * value if what == "norm" else value
                sizes[what, layer] += size
        means: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for (what, layer), size in sizes.items():
            means[what][layer] = sums[what][layer] / size
        figures = {
            catalog.LAYER_ACTIVATION_RMS: {layer: mean**0.5 for layer, mean in means["norm"].items()},
            catalog.LAYER_ACTIVATION_MAX: largest,
            catalog.LAYER_SATURATION: means["saturated"],
            catalog.LAYER_SPARSITY: {layer: 1 - mean for layer, mean in means["nonzero_input"].items()},
        }
        sample.layers |= {field.series: Layers.of(values) for field, values in figures.items() if values}
        if sample.new_round:
            sample.relu_zeros = {layer: 1 - mean for layer, mean in means["nonzero_output"].items()}


class Activations(Signal):
    """Reduces each tensor at once, since the next operation may overwrite it in place."""

    name = "activations"

    def __init__(self, context: CollectorContext) -> None:
        self._copier, self._hook = context.copier, context.tracker.hook
        self._extremes = self._norms = self._zeros = True  # which are due in this step
        self.discard()

    def start(self, round: Round, events: Events) -> None:
        self._extremes, self._norms, self._zeros = map(round.has, (EXTREMES, NORMS, ZEROS))
        if self._extremes or self._zeros:
            events.inputs = self._observe_input
        if self._extremes or self._norms:
            events.forward = lambda layer, module, _, outputs: self._observe_output(layer, module, outputs)

    def finish(self, layout: Layout) -> Sequence[Pending]:
        entries, scalars = [one for one, _ in self._entries], [one for _, one in self._entries]
        self.discard()
        return [ActivationSample(entries, self._copier.gather(scalars))] if entries else []

    def discard(self) -> None:
        # One list, since a signal handler that raises could leave two out of step.
        self._entries: list[tuple[tuple[str, str, int], Tensor]] = []

    def _observe_input(self, layer: str, fed: Tensor, axis: int, trains: bool) -> None:
        if trains and self._zeros:
            self._add("nonzero_input", layer, fed, _nonzero(fed))
        elif not trains and self._extremes:
            self._add("raw_input", layer, fed, *extremes(fed))

    def _observe_output(self, layer: str, module: nn.Module, outputs: Any) -> None:
        if (output := measurable(outputs)) is None:
            return
        if not self._extremes and isinstance(module, nn.ReLU | nn.Tanh | nn.Sigmoid):
            return
        if isinstance(module, nn.ReLU):
            self._add("nonzero_output", layer, output, _nonzero(output))
        elif isinstance(module, nn.Tanh):
            self._add("saturated", layer, output, count(lambda x: x.abs() > _SATURATED, output))
        elif isinstance(module, nn.Sigmoid):
            saturated = count(lambda x: (x - 0.5).abs_().mul_(2) > _SATURATED, output)
            self._add("saturated", layer, output, saturated)
        elif module._parameters or id(module) in self._hook.layout.flat.by_module:
            self._add_output(layer, output)

    def _add_output(self, layer: str, output: Tensor) -> None:
        if self._extremes:
            self._add("extreme", layer, output, *extremes(output))
        if self._norms:
            self._add("norm", layer, output, _norm(output))

    def _add(self, what: str, layer: str, tensor: Tensor, *scalars: Tensor) -> None:
        self._entries += zip(repeat((what, layer, tensor.numel())), scalars)


def _nonzero(tensor: Tensor) -> Tensor:
    """On a CPU, torch counts floats with a branch for each, which is 13 times slower after a ReLU."""
    return count(Tensor.bool, tensor) if copiers.on_host(tensor) else _norm(tensor, order=0)


def _norm(tensor: Tensor, order: int = 2) -> Tensor:
    dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    if copiers.on_host(tensor) and tensor.numel() > 16 * ROW:  # there, one long float32 sum loses digits
        if tensor.is_contiguous() and not tensor.numel() % ROW:
            tensor = tensor.view(-1, ROW)  # an image's own rows are too short to be summed fast
        tensor = vector_norm(tensor, dim=-1, dtype=dtype)
    return vector_norm(tensor, order, dtype=dtype)  # type: ignore[no-any-return]
