"""Gathers what the run store keeps, until the next batch is cut. It does no I/O."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from gradlens_otel.history.store.schema import METRIC, STEPS
from gradlens_otel.history.store.tables import ABSENT, Table, stacked
from gradlens_otel.records import Layers, Sample
from gradlens_otel.worker.figures import Figures

MOST_METRICS = 500
_LONGEST_GAP = 100  # steps between two rows of the layers' gradient norms
_COLUMNS = (
    "time",
    "loss",
    "grad_norm",
    "learning_rate",
    "step_seconds",
    "samples",
    "tokens",
    "gradient_cosine",
    "loss_scale",
    "skipped",
    "nonfinite_weights",
    "gradients_kept",
    "host_memory_bytes",
    "device_memory_bytes",
    "mark",
)
_WIDTH = len(_COLUMNS) + 1
_ROW = struct.Struct(f"{_WIDTH}d")


class PendingRows:
    """`add` runs for every step, so it only appends numbers."""

    def __init__(self, with_layers: bool) -> None:
        self.too_many_metrics = False
        self._with_layers = with_layers
        self._rows = bytearray()
        self._metrics: dict[str, array[float]] = {}  # each a row's place and its value, in turn
        self._layers: defaultdict[str, list[tuple[int, Layers]]] = defaultdict(list)
        self._marks: list[tuple[int, int, Mapping[str, object]]] = []
        self._coming_tags: Mapping[str, object] | None = None
        self._mark = ABSENT
        self._mark_count = self._count = self._due = 0
        self._peak: tuple[float, int, Layers] | None = None

    def mark(self, tags: Mapping[str, object]) -> None:
        self._coming_tags = tags

    def add(self, figures: Figures, sample: Sample) -> None:
        if self._coming_tags is not None:
            self._mark = self._mark_count = self._mark_count + 1
            self._marks.append((self._mark_count, sample.step, self._coming_tags))
            self._coming_tags = None
        if figures.custom:
            self._add_metrics(figures.custom)
        norm, absent = sample.gradient_norm, ABSENT
        self._rows += _ROW.pack(
            sample.step,
            figures.wall_time or absent,
            absent if sample.loss is None else sample.loss,
            absent if norm is None else norm,
            absent if sample.learning_rate is None else sample.learning_rate,
            absent if sample.step_seconds is None else sample.step_seconds,
            absent if figures.samples is None else figures.samples,
            absent if figures.tokens is None else figures.tokens,
            absent if sample.gradient_cosine is None else sample.gradient_cosine,
            absent if sample.loss_scale is None else sample.loss_scale,
            sample.skipped or absent,
            sample.nonfinite_weights or absent,
            sample.gradients_kept or absent,
            sample.host_memory_bytes or absent,
            sample.device_memory_bytes or absent,
            self._mark,
        )
        if not self._with_layers:
            return
        if norm is not None and sample.gradients is not None:
            # Of each stretch, the step with the largest norm, so that no spike falls between two samples.
            if self._peak is None or not (norm <= self._peak[0] or self._peak[0] != self._peak[0]):
                self._peak = (norm, sample.step, sample.gradients)
            self._count += 1
            if self._count >= self._due:
                self.end_stretch()
        if figures.sampled:
            self._add_sampled(figures)

    def end_stretch(self) -> None:
        if self._peak is not None:
            self._layers["gradient_norm"].append(self._peak[1:])
            self._peak, self._due = None, self._count + min(_LONGEST_GAP, 1 + self._count // 100)

    def renumber(self, step: int) -> None:
        """Gradients that were applied before the first `log()` did not know the step that it would give."""
        for place in range(0, len(self._rows), _ROW.size):
            struct.pack_into("d", self._rows, place, step)
        self._marks = [(number, step, tags) for number, _, tags in self._marks]
        self._layers.clear()
        self._peak = None

    def take_marks(self) -> list[tuple[int, int, Mapping[str, object]]]:
        marks, self._marks = self._marks, []
        return marks

    def take_tables(self) -> list[tuple[str, Table]]:
        tables = [(series, stacked(rows)) for series, rows in self._layers.items()]
        self._layers.clear()
        if self._rows:
            tables.append((STEPS, self._take_steps()))
        return [(series, table) for series, table in tables if table.columns]

    def _take_steps(self) -> Table:
        rows, self._rows = np.frombuffer(self._rows).reshape(-1, _WIDTH), bytearray()
        values = np.full((len(_COLUMNS) + len(self._metrics), len(rows)), ABSENT)
        values[: len(_COLUMNS)] = rows.T[1:]
        for column, (name, pairs) in zip(values[len(_COLUMNS) :], self._metrics.items(), strict=True):
            self._metrics[name] = array("d")
            given = np.array(pairs)
            column[given[::2].astype(np.intp)] = given[1::2]
        names = (*_COLUMNS, *(METRIC + name for name in self._metrics))
        return Table(names, rows[:, 0].copy(), values).without_empty_columns()

    def _add_metrics(self, metrics: Mapping[str, float]) -> None:
        place = len(self._rows) // _ROW.size
        for name, value in metrics.items():
            if (pairs := self._metrics.get(name)) is None:
                if len(self._metrics) >= MOST_METRICS:
                    self.too_many_metrics = True
                    continue
                pairs = self._metrics[name] = array("d")
            pairs.fromlist([place, value])

    def _add_sampled(self, figures: Figures) -> None:
        sample = figures.sample
        found = {
            "weight_norm": sample.weight_norms,
            "update_ratio": sample.update_ratios,
            "activation_rms": sample.activation_rms,
            "dead_units": sample.dead_units,
        }
        if (seen := figures.activations) is not None:
            others = {
                "activation_max": seen.largest,
                "saturation": seen.saturation,
                "sparsity": seen.sparsity,
            }
            found |= {name: Layers(tuple(one), np.array(list(one.values()))) for name, one in others.items()}
        for series, layers in (found | dict(figures.deep or {})).items():
            if layers is not None and layers.names:
                self._layers[series].append((sample.step, layers))
