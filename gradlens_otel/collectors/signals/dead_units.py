"""Units that never fired over a window.

They are found at the input of each linear or convolutional layer, so it does not matter how the activation
was written. Where no hook sees that input and it is not saved, as in scripted code, the same units show as
empty columns of the layer's weight gradient.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradlens_otel import catalog
from gradlens_otel.collectors.signals.base import (
    UNITS,
    CollectorContext,
    Events,
    GradientOf,
    LayerValues,
    Pending,
    Round,
    Signal,
)
from gradlens_otel.collectors.signals.chunked import CONVOLUTIONS, measurable
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.copier import Gathered
from gradlens_otel.torch_access.model.layout import Layout, is_a

ROWS = 256  # with fewer, units that fire rarely look dead
# GELU, SiLU and their gates never give exactly 0. A unit is dead if its peak is this share of the mean peak...
_SMOOTH_SHARE = 0.01
# ...or if it never rose above 0 nor fell below this, which also finds a layer that is off altogether.
_SMOOTH_FLOOR = -1e-3
# A healthy unit's gradient column varies more than its activation does.
_COLUMN_SHARE = 0.002
# Gradients do not tell how many rows they came from. Failing a count from log(), this many steps stand in.
_COLUMN_STEPS = 16


@dataclass(slots=True)
class _Window:
    low: Tensor
    high: Tensor
    rows: float
    reached: Tensor | None = None  # for gradient columns: the largest gradient of the layer's bias


class FiringWindows(Signal):
    """A round gives each layer one window, and goes on for as long as some layer needs more rows."""

    name = "dead_units"

    def __init__(self, context: CollectorContext) -> None:
        self._copier = context.copier
        self._fixed_pace = context.settings.activations_every is not None
        self._windows: dict[str, _Window] = {}
        self._done: set[str] = set()
        self._hooked: set[str] = set()
        self._fed_now = False
        self._rows: float | None = None  # for the gradient columns of this step, until they are taken

    def start(self, round: Round, events: Events) -> None:
        if round.has(UNITS):
            self._done.clear()
        if round.has(UNITS) or self.due == 0:
            self._fed_now, self._rows = False, max(round.rows or 0, 0) or ROWS / _COLUMN_STEPS
            events.inputs, events.gradients = self._observe, self._observe_gradients

    def finish(self, layout: Layout) -> Sequence[Pending]:
        """Gives the share of each layer whose window is full. Windows of one form share their arithmetic."""
        full = [layer for layer, window in self._windows.items() if window.rows >= ROWS]
        alike: defaultdict[object, dict[int, _Window]] = defaultdict(dict)
        for place, one in enumerate(map(self._windows.pop, full)):
            alike[one.low.shape, one.low.device, one.reached is None][place] = one
        self._done.update(full)
        self.due = 0 if self._windows and self._fed_now and not self._fixed_pace else math.inf
        shares = [(list(some), self._copier.fetch(_shares(list(some.values())))) for some in alike.values()]
        return [LayerValues(catalog.LAYER_DEAD_UNITS, full, Gathered(len(full), shares))] if full else []

    def _observe(self, layer: str, fed: Tensor, axis: int, trains: bool) -> None:
        if layer in self._done:
            return
        if layer not in self._hooked:
            self._hooked.add(layer)
            self._windows.pop(layer, None)  # of gradient columns, from before the hook came
        if trains:  # otherwise it is data, whose constant features are nobody's fault
            rows = fed.numel() // fed.shape[axis]
            self._merge(layer, *_ranges(fed, axis, rows), rows)

    def _observe_gradients(self, layout: Layout, gradient_of: GradientOf) -> None:
        """Cover the layers whose input was not seen."""
        rows, self._rows = self._rows, None
        first = layout.names.layers[0]  # which takes the data
        for layer, module in layout.modules.values() if rows else ():
            if layer == first or layer in self._hooked or layer in self._done:
                continue
            if (peaks := _column_peaks(module, gradient_of)) is not None:
                window = self._merge(layer, peaks, peaks, rows or 0)
                bias = _gradient(module, "bias", gradient_of)
                reached = (peaks if bias is None else bias).abs().amax()
                window.reached = reached if window.reached is None else torch.maximum(window.reached, reached)

    def _merge(self, layer: str, low: Tensor, high: Tensor, rows: float) -> _Window:
        self._fed_now = True
        window = self._windows.get(layer)
        if window is None or window.low.shape != low.shape or window.low.device != low.device:
            window = self._windows[layer] = _Window(low, high, rows)
        else:
            window.low, window.high = torch.minimum(window.low, low), torch.maximum(window.high, high)
            window.rows += rows
        return window


def _ranges(fed: Tensor, axis: int, rows: int) -> tuple[Tensor, Tensor]:
    """Each unit's least and greatest value. On a device, one pass gives a few rows of them, to be reduced later."""
    if not copiers.on_host(fed) and rows >= ROWS and axis == fed.ndim - 1 <= 2:
        return fed.aminmax(dim=max(range(axis), key=fed.size))
    fed, axis = (fed[None], 1) if fed.ndim == 1 else (fed, axis)
    others = [one for one in range(fed.ndim) if one != axis]
    return fed.amin(others), fed.amax(others)


def _shares(windows: list[_Window]) -> Tensor:
    """NaN where a window held NaN, or no gradient reached the layer."""
    low = torch.stack([one.low for one in windows]).float()
    high = torch.stack([one.high for one in windows]).float()
    low, high = (low.amin(1), high.amax(1)) if low.ndim == 3 else (low, high)
    peak = torch.maximum(high, -low)
    mean = peak.mean(1, keepdim=True)
    known = mean[:, 0] < math.inf
    if reached := [one.reached for one in windows if one.reached is not None]:
        dead = peak <= _COLUMN_SHARE * mean
        known &= torch.stack(reached) > 0
    else:
        silent = high <= 0
        smooth = (peak < _SMOOTH_SHARE * mean) | (silent & (low > _SMOOTH_FLOOR))
        dead = torch.where(low.amin(1, keepdim=True) >= 0, silent, smooth)
    return dead.float().mean(1).masked_fill_(~known, torch.nan)


def _gradient(module: Any, name: str, gradient_of: GradientOf) -> Tensor | None:
    parameter = dict(module._parameters.items()).get(name)  # a scripted module's table has no get()
    return None if parameter is None else measurable(gradient_of(parameter))


def _column_peaks(module: Any, gradient_of: GradientOf) -> Tensor | None:
    """For each input unit of a layer, the largest magnitude among its weights' gradients."""
    kind = getattr(module, "original_name", "") if isinstance(module, torch.jit.ScriptModule) else ""
    linear = isinstance(module, nn.Linear) or kind.endswith("Linear")
    convolution = isinstance(module, CONVOLUTIONS) or kind.startswith(("Conv1d", "Conv2d", "Conv3d"))
    if not (linear or convolution or is_a(module, "Conv1D")):
        return None
    if (gradient := _gradient(module, "weight", gradient_of)) is None:
        return None
    if linear:
        others = [0]
    elif convolution and not getattr(module, "transposed", False):
        gradient = gradient.unflatten(0, (getattr(module, "groups", 1), -1))
        others = [1, *range(3, gradient.ndim)]
    else:
        others = list(range(1, gradient.ndim))
    return torch.maximum(gradient.amax(others), -gradient.amin(others)).flatten()
