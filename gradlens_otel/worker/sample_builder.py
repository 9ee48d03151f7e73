"""Turns the training thread's steps into samples. Steps with the same parameters share their arithmetic."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.catalog import LOSS_SCALE
from gradlens_otel.collectors.gradients.reading import Selection
from gradlens_otel.collectors.step import Step
from gradlens_otel.guard import Health
from gradlens_otel.loop.stopwatch import WHOLE
from gradlens_otel.records import Floats, Layers, ParameterNorms, Sample, total_of
from gradlens_otel.torch_access.copier import settle
from gradlens_otel.worker.gradient import Gradient
from gradlens_otel.worker.origins import NanOriginFinder


class SampleBuilder:
    """Reads steps in order. It remembers just enough to compare each with the one before."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._origins = NanOriginFinder()
        self._selection: Selection | None = None
        self._layers: tuple[str, ...] = ()
        self._places: NDArray[np.intp] = np.empty(0, np.intp)  # of those layers among all
        self._without: tuple[str, ...] = ()
        self._coordinates: Floats = np.empty(0)  # of the last gradient
        self._last_skip: int | None = None

    def read(self, steps: Sequence[tuple[Step, Gradient | None]]) -> list[Sample]:
        samples = [_sample_of(step) for step, _ in steps]
        pairs = [(sample, gradient) for sample, (_, gradient) in zip(samples, steps, strict=True) if gradient]
        for _, alike in groupby(pairs, key=lambda pair: id(pair[1].selection)):
            self._read_gradients(list(alike))
        for sample, (step, gradient) in zip(samples, steps, strict=True):
            if step.wall_time is not None or step.custom is None:
                self._origins.trace(step, gradient, sample)
        return samples

    def _read_gradients(self, pairs: list[tuple[Sample, Gradient]]) -> None:
        selection = pairs[0][1].selection
        if selection is not self._selection:
            self._select(selection)
        squares = np.array([gradient.squares for _, gradient in pairs])
        norms = np.sqrt(squares.sum(1)).tolist()
        by_layer = np.sqrt(selection.names.by_layer(squares)[:, self._places])
        directions = []
        for (sample, gradient), norm, layers in zip(pairs, norms, by_layer, strict=True):
            reading = gradient.reading
            if (reading.scale or reading.unknown_scale) and not self._is_unscaled(sample, gradient, norm):
                continue
            sample.gradient_norm, sample.gradients = norm, Layers(self._layers, layers)
            if gradient.lacking and math.isfinite(norm):
                sample.gradient_norm = None
            sample.updated, sample.without_gradient = gradient.updated, self._without
            if gradient.unapplied is not None and len(gradient.unapplied) == len(selection.present):
                owners = selection.names.owners[gradient.unapplied].tolist()
                sample.unapplied = {selection.names.layers[owner] for owner in owners}
            sample.gradients_kept = settle(reading.kept) > 0
            if gradient.whole:
                first = None if norm < math.inf else selection.names.parameters[gradient.first_bad()]
                names = selection.names.parameters
                sample.parameters = ParameterNorms(names, selection.present, gradient.squares, first)
            directions.append((sample, np.empty(0) if reading.coordinates is None else reading.coordinates))
        for _, alike in groupby(directions, key=lambda pair: len(pair[1])):
            self._read_cosines(list(alike))

    def _is_unscaled(self, sample: Sample, gradient: Gradient, norm: float) -> bool:
        if (scale := gradient.reading.scale) is not None:
            sample.figures[LOSS_SCALE.column] = settle(scale.factor)
            if not math.isfinite(norm):
                # Logged once for each micro-batch, one skip shows in several readings.
                sample.skipped, self._last_skip = scale.updates != self._last_skip, scale.updates
                return False
        if gradient.reading.unknown_scale:
            sample.skipped = not math.isfinite(norm)
            message = "a gradient figure is absent: there are several GradScalers. Pass yours as scaler=."
            self._health.guard("gradients").status.say_once("scaler", message)
        return not gradient.reading.unknown_scale

    def _select(self, selection: Selection) -> None:
        names = selection.names
        present = names.by_layer(selection.present.astype(float)) > 0
        trainable = names.by_layer(selection.trainable.astype(float)) > 0
        self._selection, self._places = selection, np.flatnonzero(present)
        layers = tuple(names.layers[place] for place in self._places)
        self._layers = self._layers if layers == self._layers else layers
        self._without = tuple(names.layers[place] for place in np.flatnonzero(trainable & ~present))

    def _read_cosines(self, pairs: list[tuple[Sample, Floats]]) -> None:
        before, self._coordinates = self._coordinates, pairs[-1][1]
        if len(before) != len(self._coordinates):
            before = np.zeros(len(self._coordinates))
        rows = np.array([before, *(coordinates for _, coordinates in pairs)])
        rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
        cosines = np.einsum("ij,ij->i", rows[1:], rows[:-1]).tolist()
        for (sample, _), cosine in zip(pairs, cosines, strict=True):
            sample.gradient_cosine = cosine if len(before) and math.isfinite(cosine) else None


def _sample_of(step: Step) -> Sample:
    sample = Sample(step.number, time=step.time, wall_time=step.wall_time)
    if step.times is not None and step.times.get(WHOLE, math.nan) >= 0:
        sample.parts = dict(step.times)
        sample.step_seconds = sample.parts.pop(WHOLE)
    sample.recompiles, sample.positions, sample.unread = step.recompiles, step.positions, step.unread
    if step.loss is not None:
        sample.loss = settle(step.loss)
    if step.samples is not None:
        sample.samples = settle(step.samples)
    if step.tokens is not None:
        sample.tokens = settle(step.tokens)
    if step.custom:
        sample.custom = {name: settle(value) for name, value in step.custom.items()}
    if step.losses:
        sample.losses = {name: settle(value) for name, value in step.losses.items()}
        sample.loss = total_of(sample.losses)
        named = {f"loss/{name}": value for name, value in sample.losses.items()}
        sample.custom = named | (sample.custom or {})
    if step.learning_rates:
        sample.learning_rates = list(map(settle, step.learning_rates))
        sample.learning_rate = max(sample.learning_rates)
    sample.new_round, sample.setup = step.new_round, step.setup
    sample.loop, sample.actions = step.loop, step.actions
    sample.discarded = bool(step.gradient) and step.gradient[0].discarded
    for pending in step.sampled:
        pending.write(sample)
    return sample
