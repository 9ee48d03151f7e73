"""Deep statistics of chosen layers: their inputs, outputs, weights, gradients and output gradients."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradlens_otel.collectors.signals.base import CollectorContext, Events, GradientOf, Pending, Round, Signal
from gradlens_otel.collectors.signals.chunked import measurable
from gradlens_otel.collectors.signals.statistics import (
    channel_axis,
    implicit_rate,
    sample_of,
    statistics_of,
    widened,
)
from gradlens_otel.collectors.signals.weights import form_of
from gradlens_otel.config import SettingError, suggestion
from gradlens_otel.loop.names import NameLimit
from gradlens_otel.records import Layers, Sample
from gradlens_otel.torch_access.copier import Gathered
from gradlens_otel.torch_access.hooks.taps import Taps
from gradlens_otel.torch_access.model.layout import Layout, is_whole

EVERY = 100  # steps between two samples, unless a setting says otherwise
KINDS = ("input", "output", "weight", "gradient", "output_gradient")
_SCALED = ("gradient", "output_gradient", "implicit_rate")
_MOST_NAMES = 100  # of users' statistics

Statistic = Callable[[Tensor], Any]


class DeepSample(NamedTuple):
    entries: list[tuple[str, str]]  # series and layer
    values: Gathered

    def write(self, sample: Sample) -> None:
        by_series: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for (series, layer), value in zip(self.entries, self.values.values().tolist(), strict=True):
            by_series[series][layer] = value
        sample.layers |= {name: Layers.of(one) for name, one in by_series.items()}


def _chosen(layout: Layout, patterns: str) -> frozenset[str]:
    """A name picks any module. A pattern picks those that have parameters, or no children."""
    modules = dict(layout.modules.values())
    plain = [name for name, one in modules.items() if one._parameters or not one._modules]
    chosen: set[str] = set()
    for pattern in filter(None, map(str.strip, patterns.split(","))):
        found = [pattern] if pattern in modules else [name for name in plain if fnmatchcase(name, pattern)]
        if not found:
            raise SettingError(f"deep: no layer matches {pattern!r}. {suggestion(pattern, modules)[:300]}")
        chosen.update(found)
    return frozenset(chosen)


class Deep(Signal):
    """Of a module that is called several times in a step, it measures the first call."""

    name, budgeted = "deep", False

    def __init__(self, context: CollectorContext) -> None:
        health, settings = context.health, context.settings
        self._every = settings.deep_every or settings.activations_every or EVERY
        self._begun = 0
        self.layers: frozenset[str] = frozenset()
        self.statistics: dict[str, list[Statistic]] = {kind: [] for kind in KINDS}
        self._copier, self._scaler, self._health = context.copier, context.scaler, health
        self._taps = Taps(health.guard("deep"))
        self._names = NameLimit("names of statistics", _MOST_NAMES, health.guard("deep"))
        self._found: dict[tuple[str, str], dict[str, Tensor]] = {}  # by kind and layer
        self._training: dict[str, bool] = {}  # the layers seen, and the mode that each was in
        # A weight, its form, and samples of it and of its gradient.
        self._held: dict[str, tuple[Tensor, object, Tensor, Tensor]] = {}
        self._axis: tuple[torch.Size, int] | None = None  # of the last output whose module told
        self._scalers: set[int] = set()

    def choose(self, layout: Layout, patterns: str) -> None:
        self.layers, self.due = _chosen(layout, patterns), 0

    def add_statistic(self, layout: Layout, kind: str, statistic: Statistic) -> None:
        self.layers, self.due = self.layers or _chosen(layout, "*"), 0
        self.statistics[kind].append(statistic)

    def start(self, round: Round, events: Events) -> None:
        if round.steps >= self.due:
            self._begun, events.forward, events.gradients = round.steps, self._observe, self._after_backward

    def _observe(self, layer: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if layer not in self.layers:
            if (out := measurable(output)) is not None:
                self._channel(module, out)
            return
        if layer in self._training and module.training <= self._training[layer]:
            return  # only a call in training mode replaces one in evaluation mode
        self._training[layer] = module.training
        fed, out = measurable(inputs), measurable(output)
        if fed is not None and fed is not out:  # an in-place module has overwritten its input
            self._measure("input", layer, fed, self._channel(module, fed))
        if out is not None:
            axis = self._channel(module, out)
            self._measure("output", layer, out, axis)
            self._taps.on_gradient(out, lambda gradient: self._output_gradient(layer, gradient, axis))

    def _after_backward(self, layout: Layout, gradient_of: GradientOf) -> None:
        for layer, module in layout.modules.values():
            if layer not in self.layers or (weight := _weight_of(module)) is None:
                continue
            if (values := measurable(weight.data)) is None:
                continue
            if ("weight", layer) not in self._found:
                self._measure("weight", layer, values, 0)
            if (gradient := self._unscaled(gradient_of(weight))) is not None:
                self._measure("gradient", layer, gradient, 0)
                before, slope = (widened(sample_of(one)).clone() for one in (values, gradient))
                self._held[layer] = (weight, form_of(weight), before, slope)

    def finish(self, layout: Layout) -> Sequence[Pending]:
        self.due = self._begun + self._every
        for layer, (weight, form, before, gradient) in self._held.items():
            if form == form_of(weight):
                change = widened(sample_of(weight.data)) - before
                self._found["implicit_rate", layer] = implicit_rate(change, gradient)
        # The optimizer's step may have shown that another scaler is in charge than the one we divided by.
        sure = self._scalers <= {self._scaler_in_charge()}
        found = {
            (f"{kind}.{name}", layer): value
            for (kind, layer), values in self._found.items()
            if sure or kind not in _SCALED
            for name, value in values.items()
        }
        self.discard()
        return [DeepSample(list(found), self._copier.gather(list(found.values())))] if found else []

    def discard(self) -> None:
        self._taps.remove()
        self._found, self._training, self._held, self._scalers = {}, {}, {}, set()

    def _scaler_in_charge(self) -> int:
        scaler = self._scaler.scaler
        return id(scaler) if scaler is not None and scaler.is_enabled() else 0

    def _channel(self, module: nn.Module, tensor: Tensor) -> int:
        if (axis := channel_axis(module, tensor)) is not None:
            self._axis = (tensor.shape, axis)
            return axis
        if self._axis is not None and self._axis[0] == tensor.shape:
            return self._axis[1]
        return 1 if tensor.ndim > 3 else tensor.ndim - 1

    def _output_gradient(self, layer: str, gradient: Tensor, axis: int) -> None:
        self._scaler.search()
        if (unscaled := self._unscaled(gradient)) is not None:
            self._measure("output_gradient", layer, unscaled, axis)

    def _unscaled(self, gradient: Tensor | None) -> Tensor | None:
        if (gradient := measurable(gradient)) is None or self._scaler.ambiguous:
            return None
        scale = self._scaler.scale()
        self._scalers.add(self._scaler_in_charge())
        if scale is None or scale.unscaled:
            return gradient
        factor = self._scaler.factor()
        factor = factor.to(gradient.device, non_blocking=True) if isinstance(factor, Tensor) else factor
        return widened(gradient, copy=True).div_(factor)

    def _measure(self, kind: str, layer: str, tensor: Tensor, channel: int) -> None:
        found = self._found[kind, layer] = statistics_of(tensor, channel, kind not in ("weight", "gradient"))
        defaults = set(found) | {"dead_channels", "dead_positions"}
        for statistic in self.statistics[kind]:
            try:
                for name, value in _results(statistic, tensor, self._names).items():
                    found[f"user_{name}" if name in defaults else name] = value
            except Exception as error:
                self._health.guard("metric").count(error)


def _weight_of(module: nn.Module) -> Tensor | None:
    own = (module._parameters.get("weight"), *module._parameters.values())
    parameters = [one for one in own if one is not None]
    return parameters[0] if parameters and not is_lazy(parameters[0]) and is_whole(parameters[0]) else None


def _results(statistic: Statistic, tensor: Tensor, names: NameLimit) -> dict[str, Tensor]:
    given = statistic(widened(tensor, copy=True))  # a copy, so that nothing it does reaches training
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        given = {getattr(statistic, "__name__", "metric").strip("<>"): given}
    results = {}
    for key, value in given.items():
        if (name := names.admit(str(key).encode(errors="replace").decode())) is None:
            continue
        if not isinstance(value, Tensor):
            value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if value.numel() != 1:
            raise ValueError(f"{name} must be one number, not a tensor of shape {tuple(value.shape)}")
        results[name] = widened(value.reshape(()))
    return results
