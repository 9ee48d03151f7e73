"""The latest per-layer figures, and their series."""

import math
from collections.abc import Mapping

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from gradlens_otel.collectors.signals.dead_units import ROWS
from gradlens_otel.records import Layers, Series
from gradlens_otel.worker.figures import Figures
from gradlens_otel.worker.series.groups import group_layers

_NORMS = (catalog.LAYER_GRADIENT_NORM, catalog.LAYER_WEIGHT_NORM)  # a group of any other shows its worst
_DEAD_STEPS = 1000  # a dead-unit figure that is not renewed lasts at least this long


class LayerFigures:
    """Each round of sampling replaces the last, so a layer that is no longer seen has no figure."""

    def __init__(self, every: int | None) -> None:
        self.relu_zeros: dict[str, float] = {}
        self._gradients: Layers | None = None
        self._sampled: dict[Metric, Mapping[str, float]] = {}
        self._dead: dict[str, tuple[float, int, int]] = {}  # the share, and its step count and round
        self._dead_rounds = 3 if every is None else ROWS + 3  # at a fixed pace, a round may bring one row
        self._steps = self._round = self._update_round = 0
        self._measured: tuple[str, ...] = ()
        self._groups: dict[str, str] = {}

    def add(self, figures: Figures) -> None:
        sample, sampled = figures.sample, self._sampled
        self._steps += 1
        self._gradients = sample.gradients if figures.gradient else None
        if figures.new_round:
            self._start_round(figures)
        if sample.update_ratios is not None:
            sampled[catalog.LAYER_UPDATE_RATIO], self._update_round = (
                sample.update_ratios.as_dict(),
                self._round,
            )
        if sample.dead_units is not None:
            for layer, share in sample.dead_units.as_dict().items():
                self._dead[layer] = (share, self._steps, self._round)

    def dead_units(self) -> dict[str, float]:
        return {layer: share for layer, (share, _, _) in self._dead.items()}

    def forget(self) -> None:
        self._gradients = None
        self.forget_samples()

    def forget_samples(self) -> None:
        self._sampled, self._dead, self.relu_zeros = {}, {}, {}

    def series(self, measured: tuple[str, ...]) -> dict[Metric, Series]:
        if measured != self._measured:
            self._measured, self._groups = measured, group_layers(measured)
        figures = self._sampled | {catalog.LAYER_DEAD_UNITS: self.dead_units()}
        if self._gradients is not None:
            figures[catalog.LAYER_GRADIENT_NORM] = self._gradients.as_dict()
        series = {metric: self._grouped(values, metric in _NORMS) for metric, values in figures.items()}
        groups = dict.fromkeys(self._groups.values())
        series[catalog.LAYER_INFO] = {(group, f"{place:03d}"): 1 for place, group in enumerate(groups)}
        return series

    def _start_round(self, figures: Figures) -> None:
        self._round += 1
        update = self._sampled.get(catalog.LAYER_UPDATE_RATIO)
        sampled = self._sampled
        sampled.clear()
        if update and self._round - self._update_round <= 1:  # it may be measured a step after the rest
            sampled[catalog.LAYER_UPDATE_RATIO] = update
        if (norms := figures.sample.weight_norms) is not None:
            sampled[catalog.LAYER_WEIGHT_NORM] = norms.as_dict()
        self.relu_zeros = {}
        if (activations := figures.activations) is not None:
            self.relu_zeros = activations.relu_zeros
            sampled[catalog.LAYER_ACTIVATION_RMS] = activations.rms
            sampled[catalog.LAYER_ACTIVATION_MAX] = activations.largest
            sampled[catalog.LAYER_SATURATION] = activations.saturation
            sampled[catalog.LAYER_SPARSITY] = activations.sparsity
        self._dead = {
            layer: (share, steps, then)
            for layer, (share, steps, then) in self._dead.items()
            if self._steps - steps <= _DEAD_STEPS or self._round - then <= self._dead_rounds
        }

    def _grouped(self, values: Mapping[str, float], is_norm: bool) -> Series:
        series: dict[tuple[str, ...], float] = {}
        for layer, value in values.items():
            if layer in self._groups:
                key = (self._groups[layer],)
                if (other := series.get(key)) is not None:
                    worst = math.nan if math.isnan(other + value) else max(other, value)
                    value = math.hypot(other, value) if is_norm else worst
                series[key] = value
        return series
