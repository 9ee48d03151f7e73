"""The latest per-layer figures, and their series."""

import math
from collections.abc import Callable, Mapping, Sequence

from gradlens_otel import catalog
from gradlens_otel.catalog import FIELDS, Field, Metric
from gradlens_otel.collectors.requests import LoopState
from gradlens_otel.collectors.signals.base import TURNS
from gradlens_otel.collectors.signals.schedule import AGREED_GAP
from gradlens_otel.groups import group_layers
from gradlens_otel.guard import Guard
from gradlens_otel.records import Layers, Pipelined, Sample, Series
from gradlens_otel.worker.consumer import Consumer

_JOINS: dict[str, Callable[[float, float], float]] = {"norm": math.hypot, "max": max, "min": min}
_SUMMED = (catalog.LAYER_WEIGHT_NORM, catalog.LAYER_UPDATE_RATIO)  # over ranks, like the gradient
# These are filed under the module that made the call, which may have no weights or activations of its own.
_OF_ANY_MODULE = (
    catalog.LAYER_ATTENTION_LOGIT,
    catalog.LAYER_ATTENTION_ENTROPY,
    catalog.LAYER_EXPERT_LOAD,
    catalog.LAYER_EXPERT_CONCENTRATION,
)


class LayerFigures(Consumer):
    """Each round of sampling replaces the last, so a layer that is no longer seen has no figure."""

    def __init__(
        self, every: int | None, shown: bool, loop: Callable[[], LoopState], sampling: Guard
    ) -> None:
        self.statistics: dict[str, Layers] = {}  # the latest deep ones
        self._every, self._shown, self._loop, self._sampling = every or 1, shown, loop, sampling
        self._gradients: Layers | None = None
        self._sampled: dict[Field, dict[str, tuple[float, int, int]]] = {}  # a value, its step and its round
        self._steps = self._round = 0
        self._measured: tuple[str, ...] = ()
        self._groups: dict[str, str] = {}
        self._pipelined: Pipelined | None = None
        self._expiry = math.inf  # the count of steps at which what the latest round has not renewed goes

    def add(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if sample.custom is not None and sample.is_metrics_only:
                continue
            self._steps += 1
            if not sample.unread:
                self._gradients = sample.gradients if sample.parameters else None
            if sample.new_round:
                self._round += 1
                turns = len(TURNS) - 1 if self._loop().devices else 0  # in which its figures may come
                self._expiry = min(self._expiry, self._steps + turns)
            if self._steps >= self._expiry:
                self._expire()
            if sample.layers:
                self._add_sampled(sample.layers, sample.summed_over_ranks)
            self._pipelined = sample.pipelined or self._pipelined

    def latest(self, field: Field) -> dict[str, float]:
        return {layer: value for layer, (value, _, _) in self._sampled.get(field, {}).items()}

    def forget(self) -> None:
        self._gradients, self._sampled = None, {}

    def series(self, now: float) -> dict[Metric, Series]:
        if not self._sampling.enabled:
            self._sampled = {}
        pipelined = self._pipelined
        if not self._shown and not (pipelined and pipelined.leads):
            return {}
        if (measured := (pipelined or self._loop().names).measured) != self._measured:
            self._measured, self._groups = measured, group_layers(measured)
        figures = {field: self.latest(field) for field in self._sampled}
        if not self._shown:  # a later stage, which gives only what rank 0 cannot know
            figures = {field: some for field, some in figures.items() if field not in _SUMMED}
        elif self._gradients is not None:
            figures[catalog.LAYER_GRADIENT_NORM] = self._gradients.as_dict()
        series: dict[Metric, Series] = {field: self._grouped(some, field) for field, some in figures.items()}
        if self._shown:
            groups = dict.fromkeys(self._groups.values())
            series[catalog.LAYER_INFO] = {(group, f"{place:03d}"): 1 for place, group in enumerate(groups)}
        return series

    def _add_sampled(self, found: dict[str, Layers], agreed: bool) -> None:
        for series in found.keys() & FIELDS.keys():
            # A sum stands until the next is due, however many rounds this rank makes meanwhile.
            summed = agreed and FIELDS[series] in _SUMMED
            steps = self._steps + (2 * max(AGREED_GAP, self._every) if summed else 0)
            values = {layer: (value, steps, self._round) for layer, value in found[series].as_dict().items()}
            self._sampled.setdefault(FIELDS[series], {}).update(values)
        deep = {series: one for series, one in found.items() if series not in FIELDS}
        self.statistics = deep or self.statistics

    def _expire(self) -> None:
        self._expiry = math.inf
        for field, values in self._sampled.items():
            step, round = self._steps - field.steps * self._every, self._round - field.rounds
            kept = {layer: one for layer, one in values.items() if one[1] > step or one[2] > round}
            self._sampled[field] = kept

    def _grouped(self, values: Mapping[str, float], field: Field) -> Series:
        series: dict[tuple[str, ...], float] = {}
        groups = group_layers(tuple(values)) if field in _OF_ANY_MODULE else self._groups
        for layer, value in values.items():
            if layer in groups:
                key = (groups[layer],)
                if (other := series.get(key)) is not None:
                    value = math.nan if math.isnan(other + value) else _JOINS[field.joined](other, value)
                series[key] = value
        return series
