"""Gathers what the run store keeps, until the next batch is cut. It does no I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradlens_otel.catalog import LAYER_GRADIENT_NORM
from gradlens_otel.history.store.samples import table_of
from gradlens_otel.history.store.schema import METRIC, STEPS
from gradlens_otel.history.store.tables import ABSENT, StepTable, stacked
from gradlens_otel.records import Layers, Sample

MOST_METRICS = 500
_SPARE_CELLS = 16_384  # empty ones that any table may have
_LONGEST_GAP = 100  # steps between two rows of the layers' gradient norms


class PendingRows:
    def __init__(self, with_layers: bool) -> None:
        self.too_many_metrics = False
        self._with_layers = with_layers
        self._samples: list[Sample] = []
        self._marked: list[float] = []  # for each of them, the number of its mark
        self._metrics: set[str] = set()
        self._layers: defaultdict[str, list[tuple[int, Layers]]] = defaultdict(list)
        self._marks: list[tuple[int, int, Mapping[str, object]]] = []
        self._coming_tags: Mapping[str, object] | None = None
        self._mark_count = self._count = self._due = 0
        self._peak: tuple[float, int, Layers] | None = None

    def mark(self, tags: Mapping[str, object]) -> None:
        self._coming_tags = tags

    def add(self, samples: Sequence[Sample]) -> None:
        if self._coming_tags is not None:
            self._mark_count += 1
            self._marks.append((self._mark_count, samples[0].step, self._coming_tags))
            self._coming_tags = None
        rows = self._samples
        for sample in samples:
            metrics = sample.custom if sample.custom and sample.is_metrics_only else None
            same_step = rows and rows[-1].step == sample.step
            if metrics and same_step and metrics.keys().isdisjoint(rows[-1].custom or ()):
                rows[-1] = replace(
                    rows[-1], custom=(rows[-1].custom or {}) | metrics
                )  # it joins its step's row
            else:
                rows.append(sample)
        self._marked += [self._mark_count or ABSENT] * (len(rows) - len(self._marked))
        for sample in samples if self._with_layers else ():
            if (norm := sample.gradient_norm) is not None and sample.gradients is not None:
                # Of each stretch, the step with the largest norm, so that no spike falls between two samples.
                if self._peak is None or not (norm <= self._peak[0] or self._peak[0] != self._peak[0]):
                    self._peak = (norm, sample.step, sample.gradients)
                self._count += 1
                if self._count >= self._due:
                    self.end_stretch()
            for series, layers in sample.layers.items():
                if layers.names:
                    self._layers[series].append((sample.step, layers))

    def end_stretch(self) -> None:
        if self._peak is not None:
            self._layers[LAYER_GRADIENT_NORM.series].append(self._peak[1:])
            self._peak, self._due = None, self._count + min(_LONGEST_GAP, 1 + self._count // 100)

    def renumber(self, step: int) -> None:
        """Gradients that were applied before the first `log()` did not know the step that it would give."""
        self._samples = [replace(sample, step=step) for sample in self._samples]
        self._marks = [(number, step, tags) for number, _, tags in self._marks]
        self._layers.clear()
        self._peak = None

    def take_marks(self) -> list[tuple[int, int, Mapping[str, object]]]:
        marks, self._marks = self._marks, []
        return marks

    def take_tables(self) -> list[tuple[str, StepTable]]:
        tables = [(series, stacked(rows)) for series, rows in self._layers.items()]
        self._layers.clear()
        samples, marked, self._samples, self._marked = self._samples, self._marked, [], []
        tables += [(STEPS, self._table(samples[part], marked[part])) for part in _stretches(samples)]
        return [(series, table) for series, table in tables if table.columns]

    def _table(self, samples: list[Sample], marked: list[float]) -> StepTable:
        more: defaultdict[str, list[float]] = defaultdict(lambda: [ABSENT] * len(samples), mark=marked)
        for place, sample in enumerate(samples):
            for name, value in sample.custom.items() if sample.custom else ():
                if name in self._metrics or len(self._metrics) < MOST_METRICS:
                    self._metrics.add(name)
                    more[METRIC + name][place] = value
                else:
                    self.too_many_metrics = True
        table = table_of(samples)
        values = np.concatenate([table.values, list(more.values())])
        return StepTable((*table.columns, *more), table.steps, values).without_empty_columns()


def _stretches(samples: list[Sample]) -> Iterator[slice]:
    """A table has a cell for every metric in every row, so rare metrics get short tables of their own."""
    names: set[str] = set()
    start = logged = 0
    for place, sample in enumerate(samples):
        custom = sample.custom or ()
        names.update(custom)
        logged += len(custom)
        if (place + 1 - start) * min(len(names), MOST_METRICS) > 2 * logged + _SPARE_CELLS:
            yield slice(start, place)
            names, start, logged = set(custom), place, len(custom)
    if samples:
        yield slice(start, None)
