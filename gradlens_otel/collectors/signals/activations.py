"""Statistics of layers' inputs and outputs, on sampled steps."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from gradlens_otel.collectors import copier as copiers
from gradlens_otel.collectors.copier import Gathered, HostCopier, is_readable
from gradlens_otel.collectors.gradients.norms import ROW
from gradlens_otel.collectors.signals.dead_units import unit_axis
from gradlens_otel.collectors.signals.pieces import count, extremes, nonzero
from gradlens_otel.records import Origin

_SATURATED = 0.99  # of the way from the middle of the range to either end


def measurable(value: Any) -> Tensor | None:
    """The tensor to measure in a module's input or output: the value itself, or the first thing in it."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list) and value:
        value = value[0]
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
        return None
    usable = value.is_floating_point() and value.element_size() > 1 and value.numel() and is_readable(value)
    return value if usable else None


class ActivationFigures(NamedTuple):
    """Each by layer. A module that is called several times in a step gets the figure over all its calls."""

    rms: dict[str, float]
    largest: dict[str, float]
    saturation: dict[str, float]
    sparsity: dict[str, float]  # of inputs
    relu_zeros: dict[str, float]  # of nn.ReLU's outputs, as gradlens reports them
    origin: Origin | None  # the first call that saw NaN or infinity


class ActivationSample(NamedTuple):
    entries: list[tuple[str, str, int]]  # what was measured, in which layer, over how many elements
    values: Gathered

    def figures(self) -> ActivationFigures:
        sums: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        sizes: defaultdict[tuple[str, str], int] = defaultdict(int)
        largest: dict[str, float] = {}
        origin = None
        for (what, layer, size), value in zip(self.entries, self.values.values().tolist(), strict=True):
            if what in ("extreme", "raw_input"):
                if origin is None and not np.isfinite(value):
                    origin = Origin("forward" if what == "extreme" else "input", layer)
                if what == "extreme":
                    largest[layer] = float(np.maximum(largest.get(layer, 0.0), abs(value)))
            else:
                sums[what][layer] += value * value if what == "norm" else value
                sizes[what, layer] += size

        def means(what: str) -> dict[str, float]:
            return {layer: total / sizes[what, layer] for layer, total in sums[what].items()}

        return ActivationFigures(
            rms={layer: mean**0.5 for layer, mean in means("norm").items()},
            largest=largest,
            saturation=means("saturated"),
            sparsity={layer: 1 - mean for layer, mean in means("nonzero_input").items()},
            relu_zeros={layer: 1 - mean for layer, mean in means("nonzero_output").items()},
            origin=origin,
        )


class Activations:
    """Reduces each tensor at once, since the next operation may overwrite it in place."""

    def __init__(self, copier: HostCopier) -> None:
        self._copier = copier
        self._entries: list[tuple[str, str, int]] = []
        self._scalars: list[Tensor] = []

    def observe(self, layer: str, module: nn.Module, fed: Tensor | None, output: Tensor | None) -> None:
        if fed is not None and unit_axis(module, fed) is not None:
            if fed.requires_grad:
                self._add("nonzero_input", layer, fed, _nonzero(fed))
            else:
                self._add("raw_input", layer, fed, *extremes(fed))
        if output is None:
            return
        if isinstance(module, nn.ReLU):
            self._add("nonzero_output", layer, output, _nonzero(output))
        elif isinstance(module, nn.Tanh):
            self._add("saturated", layer, output, count(lambda x: x.abs() > _SATURATED, output))
        elif isinstance(module, nn.Sigmoid):
            self._add(
                "saturated", layer, output, count(lambda x: (x - 0.5).abs_().mul_(2) > _SATURATED, output)
            )
        elif module._parameters:
            self._add("extreme", layer, output, *extremes(output))
            self._add("norm", layer, output, _norm(output))

    def finish(self) -> ActivationSample | None:
        entries, scalars = self._entries, self._scalars
        self.discard()
        return ActivationSample(entries, self._copier.gather(scalars)) if entries else None

    def discard(self) -> None:
        self._entries, self._scalars = [], []

    def _add(self, what: str, layer: str, tensor: Tensor, *scalars: Tensor) -> None:
        self._entries += [(what, layer, tensor.numel())] * len(scalars)
        self._scalars += scalars


def _nonzero(tensor: Tensor) -> Tensor:
    """On a CPU, torch counts floats with a branch for each, which is 13 times slower after a ReLU."""
    if copiers.on_host(tensor) or not tensor.ndim:
        return count(Tensor.bool, tensor)
    return nonzero(tensor, range(tensor.ndim))


def _norm(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    if tensor.numel() > 16 * ROW:  # one long float32 sum loses digits
        if tensor.is_contiguous() and not tensor.numel() % ROW:
            tensor = tensor.view(-1, ROW)  # an image's own rows are too short to be summed fast
        tensor = vector_norm(tensor, dim=-1, dtype=dtype)
    return vector_norm(tensor, dtype=dtype)  # type: ignore[no-any-return]
