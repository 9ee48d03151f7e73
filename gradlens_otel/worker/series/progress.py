"""Totals and the latest whole-model figures, and their series."""

import math
from collections import Counter, deque
from collections.abc import Sequence

from gradlens_otel import catalog
from gradlens_otel.catalog import FIGURES, Metric
from gradlens_otel.guard import Guard
from gradlens_otel.records import Sample, Series
from gradlens_otel.worker.consumer import Consumer

PEAK_SECONDS = 120
MOST_CUSTOM = 50
MOST_GROUPS = 16  # of learning rates
_ACTIONS = ("skip", "rollback")
_SOURCES = ("loss", "gradient", "weight")


class Totals(Consumer):
    """Counts that no step may miss. One thread adds to them, and any may read."""

    def __init__(self, protected: bool = False) -> None:
        self.counts: dict[str, float] = dict.fromkeys(("steps", "skipped", *_SOURCES), 0)
        if protected:
            self.counts |= dict.fromkeys(_ACTIONS, 0)

    def add(self, samples: Sequence[Sample]) -> None:
        counts = self.counts
        for sample in samples:
            counts["steps"] += sample.is_logged
            counts["skipped"] += sample.skipped
            for action in sample.actions:
                counts[action.kind] = counts.get(action.kind, 0) + 1
            for source in sample.nonfinite:
                counts[source] += 1
            if sample.samples is not None and 0 <= sample.samples < math.inf:
                counts["samples"] = counts.get("samples", 0) + sample.samples
            if sample.tokens is not None and 0 <= sample.tokens < math.inf:
                counts["tokens"] = counts.get("tokens", 0) + sample.tokens


def total_series(*totals: Totals) -> dict[Metric, Series]:
    counts: Counter[str] = Counter()
    for some in totals:
        counts.update(some.counts.copy())
    amounts = ((catalog.SAMPLES, "samples"), (catalog.TOKENS, "tokens"))
    series: dict[Metric, Series] = {
        catalog.STEPS: {(): counts["steps"]},
        catalog.PROTECTION_ACTIONS: {(action,): counts[action] for action in _ACTIONS if action in counts},
        catalog.SKIPPED_STEPS: {(): counts["skipped"]},
        catalog.NONFINITE_STEPS: {(source,): counts[source] for source in _SOURCES},
    }
    return series | {metric: {(): counts[name]} for metric, name in amounts if name in counts}


class Progress(Consumer):
    def __init__(self, guard: Guard, sampling: Guard) -> None:
        self._guard, self._sampling = guard, sampling
        self._sampled: dict[str, float] = {}
        self._logged: Sample | None = None
        self._latest: Sample | None = None
        self._custom: dict[str, float] = {}
        self._peaks: deque[tuple[int, float]] = deque(maxlen=PEAK_SECONDS + 1)  # one for each second

    def add(self, samples: Sequence[Sample]) -> None:
        self._latest = next(
            (one for one in reversed(samples) if not (one.unread or one.is_metrics_only)), self._latest
        )
        for sample in samples:
            if sample.is_logged:
                self._logged = sample
            if sample.new_round:
                self._sampled = {}
            for column in sample.figures:
                if FIGURES[column].sampled:
                    self._sampled[column] = sample.figures[column]
            for name, value in sample.custom.items() if sample.custom else ():
                if name in self._custom or len(self._custom) < MOST_CUSTOM:
                    self._custom[name] = value
                else:
                    message = f"only the first {MOST_CUSTOM} names in metrics= are exported."
                    self._guard.status.say_once("custom", message)
            norm, second = sample.gradient_norm, int(sample.time or 0)
            if sample.parameters and norm is not None and norm < math.inf:
                if not self._peaks or self._peaks[-1][0] != second:
                    self._peaks.append((second, norm))
                elif norm > self._peaks[-1][1]:
                    self._peaks[-1] = (second, norm)

    def forget(self) -> None:
        self._logged, self._latest, self._custom, self._sampled = None, None, {}, {}

    def series(self, now: float) -> dict[Metric, Series]:
        if not self._sampling.enabled:
            self._sampled = {}
        figures = self._sampled | (self._latest.published() if self._latest else {})
        values: dict[Metric, float | None] = {
            metric: value for column, value in figures.items() if (metric := FIGURES[column].metric)
        }
        rates: Sequence[float] = ()
        if (logged := self._logged) is not None:
            values[catalog.STEP], values[catalog.LAST_STEP] = logged.step, logged.wall_time
            values[catalog.LOSS], rates = logged.loss, logged.learning_rates[:MOST_GROUPS]
        recent = (norm for second, norm in self._peaks if second >= now - PEAK_SECONDS - 1)
        values[catalog.GRADIENT_NORM_MAX] = max(recent, default=None)
        known = {metric: value for metric, value in values.items() if value is not None}
        series: dict[Metric, Series] = {metric: {(): value} for metric, value in known.items()}
        series[catalog.LEARNING_RATE] = {(str(group),): rate for group, rate in enumerate(rates)}
        series[catalog.CUSTOM] = {(name,): value for name, value in self._custom.items()}
        return series
