"""Units that never fired over a window.

They are found at the input of each linear or convolutional layer, so it does not matter how the activation
was written. Where no hook sees that input (compiled and scripted code), the same units show as empty columns
of the layer's weight gradient.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradlens_otel.collectors.copier import Gathered, HostCopier
from gradlens_otel.collectors.model.layout import Layout, is_a
from gradlens_otel.records import Layers

ROWS = 256  # with fewer, units that fire rarely look dead
# GELU, SiLU and their gates never give exactly 0. A unit is dead if its peak is this share of the mean peak...
_SMOOTH_SHARE = 0.01
# ...or if it never rose above 0 nor fell below this, which also finds a layer that is off altogether.
_SMOOTH_FLOOR = -1e-3
# A healthy unit's gradient column varies more than its activation does.
_COLUMN_SHARE = 0.002
# Gradients do not tell how many rows they came from. Failing a count from log(), this many steps stand in.
_COLUMN_STEPS = 16

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def unit_axis(module: nn.Module, fed: Tensor) -> int | None:
    """The axis of a layer's input along which its units lie; None for other kinds of module."""
    if isinstance(module, _CONVOLUTIONS):
        return fed.ndim - len(module.kernel_size) - 1
    # Transformers' Conv1D is a linear layer with its weight transposed.
    return fed.ndim - 1 if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D" else None


class DeadSample(NamedTuple):
    layers: list[str]
    shares: Gathered  # NaN where the window held NaN, or no gradient reached the layer

    def figures(self) -> Layers:
        shares = self.shares.values()
        known = ~np.isnan(shares)
        return Layers(tuple(name for name, ok in zip(self.layers, known, strict=True) if ok), shares[known])


@dataclass(slots=True)
class _Window:
    low: Tensor
    high: Tensor
    rows: float
    reached: Tensor | None = None  # for gradient columns: the largest gradient of the layer's bias


class FiringWindows:
    """A round gives each layer one window. `waiting` is true while some layer needs more rows."""

    def __init__(self, copier: HostCopier) -> None:
        self._copier = copier
        self._windows: dict[str, _Window] = {}
        self._done: set[str] = set()
        self._hooked: set[str] = set()
        self._fed_now = False

    @property
    def waiting(self) -> bool:
        return bool(self._windows) and self._fed_now

    def start_step(self, new_round: bool) -> None:
        self._fed_now = False
        if new_round:
            self._done.clear()

    def observe(self, layer: str, module: nn.Module, fed: Tensor | None) -> None:
        if fed is None or layer in self._done or (axis := unit_axis(module, fed)) is None:
            return
        if layer not in self._hooked:
            self._hooked.add(layer)
            self._windows.pop(
                layer, None
            )  # of gradient columns, from a step whose forward came before the hook
        if fed.requires_grad:  # otherwise it is data, whose constant features are nobody's fault
            rows = fed[None] if fed.ndim == 1 else fed
            others = [d for d in range(rows.ndim) if d != axis + rows.ndim - fed.ndim]
            self._merge(layer, rows.amin(others), rows.amax(others), fed.numel() // fed.shape[axis])

    def observe_gradients(self, layout: Layout, samples: float | None) -> None:
        """Cover the layers that the hook did not see. `samples` is the last step's count, if known."""
        rows = max(samples or 0, 0) or ROWS / _COLUMN_STEPS
        first = layout.names.layers[0]  # which takes the data
        for layer, module in layout.modules.values():
            if layer == first or layer in self._hooked or layer in self._done:
                continue
            if (peaks := _column_peaks(module)) is not None:
                window = self._merge(layer, peaks, peaks, rows)
                bias = getattr(module._parameters["bias"], "grad", None) if _has(module, "bias") else None
                reached = (bias if type(bias) is Tensor else peaks).abs().amax()
                window.reached = reached if window.reached is None else torch.maximum(window.reached, reached)

    def finish(self) -> DeadSample | None:
        """End the step, and give the share of each layer whose window is full."""
        full = [layer for layer, window in self._windows.items() if window.rows >= ROWS]
        if not full:
            return None
        self._done.update(full)
        return DeadSample(full, self._copier.gather([_share(self._windows.pop(layer)) for layer in full]))

    def _merge(self, layer: str, low: Tensor, high: Tensor, rows: float) -> _Window:
        self._fed_now = True
        window = self._windows.get(layer)
        if window is None or window.low.shape != low.shape or window.low.device != low.device:
            window = self._windows[layer] = _Window(low, high, rows)
        else:
            window.low, window.high = torch.minimum(window.low, low), torch.maximum(window.high, high)
            window.rows += rows
        return window


def _share(window: _Window) -> Tensor:
    low, high = window.low.float(), window.high.float()
    peak = torch.maximum(high, -low)
    mean = peak.mean()
    known = mean.isfinite()
    if window.reached is not None:
        dead = peak <= _COLUMN_SHARE * mean
        known &= window.reached > 0
    else:
        silent = high <= 0
        smooth = (peak < _SMOOTH_SHARE * mean) | (silent & (low > _SMOOTH_FLOOR))
        dead = torch.where(low.amin() >= 0, silent, smooth)
    return dead.float().mean().masked_fill_(~known, torch.nan)


def _has(module: Any, parameter: str) -> bool:
    return parameter in module._parameters


def _column_peaks(module: Any) -> Tensor | None:
    """For each input unit of a layer, the largest magnitude among its weights' gradients."""
    kind = getattr(module, "original_name", "") if isinstance(module, torch.jit.ScriptModule) else ""
    linear = isinstance(module, nn.Linear) or kind.endswith("Linear")
    convolution = isinstance(module, _CONVOLUTIONS) or kind.startswith(("Conv1d", "Conv2d", "Conv3d"))
    if not (linear or convolution or is_a(module, "Conv1D")) or not _has(module, "weight"):
        return None
    gradient = module._parameters["weight"].grad
    if type(gradient) is not Tensor or gradient.layout is not torch.strided or gradient.is_complex():
        return None
    if not gradient.numel():
        return None
    if linear:
        others = [0]
    elif convolution and not getattr(module, "transposed", False):
        gradient = gradient.unflatten(0, (getattr(module, "groups", 1), -1))
        others = [1, *range(3, gradient.ndim)]
    else:
        others = list(range(1, gradient.ndim))
    return torch.maximum(gradient.amax(others), -gradient.amin(others)).flatten()
