"""Totals and the latest whole-model figures, and their series."""

import math
from collections import Counter, deque

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric
from gradlens_otel.records import Series
from gradlens_otel.worker.figures import Figures

PEAK_SECONDS = 120
MOST_CUSTOM = 50
MOST_GROUPS = 16  # of learning rates
_SOURCES = ("loss", "gradient", "weight")


class Totals:
    """Counts that no step may miss. One thread adds to them, and any may read."""

    def __init__(self) -> None:
        self.counts: dict[str, float] = dict.fromkeys(("steps", "skipped", *_SOURCES), 0)

    def add(self, figures: Figures) -> None:
        counts = self.counts
        counts["steps"] += figures.logged
        counts["skipped"] += figures.sample.skipped
        for source in figures.nonfinite:
            counts[source] += 1
        for name, amount in (("samples", figures.samples), ("tokens", figures.tokens)):
            if amount is not None and 0 <= amount < math.inf:
                counts[name] = counts.get(name, 0) + amount


def total_series(*totals: Totals) -> dict[Metric, Series]:
    counts: Counter[str] = Counter()
    for some in totals:
        counts.update(some.counts.copy())
    amounts = ((catalog.SAMPLES, "samples"), (catalog.TOKENS, "tokens"))
    series: dict[Metric, Series] = {
        catalog.STEPS: {(): counts["steps"]},
        catalog.SKIPPED_STEPS: {(): counts["skipped"]},
        catalog.NONFINITE_STEPS: {(source,): counts[source] for source in _SOURCES},
    }
    return series | {metric: {(): counts[name]} for metric, name in amounts if name in counts}


class Progress:
    def __init__(self) -> None:
        self.too_many_custom = False
        self._logged: Figures | None = None
        self._latest: Figures | None = None
        self._custom: dict[str, float] = {}
        self._peaks: deque[tuple[int, float]] = deque(maxlen=PEAK_SECONDS + 1)  # one for each second

    def add(self, figures: Figures) -> None:
        self._latest = figures
        if figures.logged:
            self._logged = figures
        for name, value in figures.custom.items():
            if name in self._custom or len(self._custom) < MOST_CUSTOM:
                self._custom[name] = value
            else:
                self.too_many_custom = True
        norm, time = figures.sample.gradient_norm, figures.sample.time
        if figures.gradient and norm is not None and time is not None and norm < math.inf:
            if not self._peaks or self._peaks[-1][0] != int(time):
                self._peaks.append((int(time), norm))
            elif norm > self._peaks[-1][1]:
                self._peaks[-1] = (int(time), norm)

    def forget(self) -> None:
        self._logged, self._latest, self._custom = None, None, {}

    def series(self, now: float) -> dict[Metric, Series]:
        values: dict[Metric, float | None] = {}
        series: dict[Metric, Series] = {}
        if (logged := self._logged) is not None:
            values[catalog.STEP], values[catalog.LAST_STEP] = logged.sample.step, logged.wall_time
            values[catalog.LOSS] = logged.sample.loss
            rates = enumerate(logged.learning_rates[:MOST_GROUPS])
            series[catalog.LEARNING_RATE] = {(str(group),): rate for group, rate in rates}
            series[catalog.CUSTOM] = {(name,): value for name, value in self._custom.items()}
        if (latest := self._latest) is not None:
            values[catalog.LOSS_SCALE] = latest.sample.loss_scale
            values[catalog.GRADIENT_NORM] = latest.sample.gradient_norm if latest.gradient else None
        recent = (norm for second, norm in self._peaks if second >= now - PEAK_SECONDS - 1)
        values[catalog.GRADIENT_NORM_MAX] = max(recent, default=None)
        return series | {metric: {(): value} for metric, value in values.items() if value is not None}
