"""Turns the training thread's steps into floats."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.collectors.copier import settle
from gradlens_otel.collectors.gradients.reading import Selection
from gradlens_otel.collectors.hooks.internals import has_peers
from gradlens_otel.collectors.signals.activations import ActivationFigures
from gradlens_otel.collectors.step import Step
from gradlens_otel.guard import Health
from gradlens_otel.records import Floats, Layers, Origin, Sample
from gradlens_otel.worker.gradient import Gradient

# Unlike `dot`, this keeps the interpreter's lock. Handing that to the trainer and back costs more than a step's work.
_sum = np.add.reduce


@dataclass(slots=True)
class Figures:
    """All that is known of one step. `sample` is the part that the detectors see."""

    sample: Sample
    logged: bool
    wall_time: float
    gradient: Gradient | None = None  # only if it is the whole model's, and was not skipped
    samples: float | None = None
    tokens: float | None = None
    custom: dict[str, float] = field(default_factory=dict)
    learning_rates: list[float] = field(default_factory=list)
    new_round: bool = False  # of sampling
    activations: ActivationFigures | None = None
    sampled: bool = False  # it has some figure that is not taken on every step
    deep: dict[str, Layers] | None = None  # by series
    nonfinite: tuple[str, ...] = ()  # the sources that hold NaN or infinity


class Interpreter:
    """Reads steps in order. It remembers just enough to compare each with the one before."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._selection: Selection | None = None
        self._layers: tuple[str, ...] = ()
        self._places: NDArray[np.intp] | None = None  # of those layers among all; None if they are all
        self._without: tuple[str, ...] = ()
        self._direction: tuple[Floats, float] | None = None
        self._last_skip: int | None = None
        self._was_bad = False

    def read(self, step: Step, gradient: Gradient | None) -> Figures:
        sample = Sample(step.number, step_seconds=step.seconds, time=step.time)
        figures = Figures(sample, step.logged, step.wall_time)
        if step.loss is not None:
            sample.loss = settle(step.loss)
        if step.samples is not None:
            figures.samples = settle(step.samples)
        if step.tokens is not None:
            figures.tokens = settle(step.tokens)
        if step.custom:
            figures.custom = {name: settle(value) for name, value in step.custom.items()}
        if step.learning_rates:
            figures.learning_rates = [settle(rate) for rate in step.learning_rates]
            sample.learning_rate = max(figures.learning_rates)
        if gradient is not None:
            self._read_gradient(gradient, figures)
        if step.sampled is not None:
            _read_sampled(step, figures)
        if step.probed is not None and step.probed.deep is not None:
            figures.deep, figures.sampled = step.probed.deep.figures(), True
        self._trace(step, gradient, figures)
        return figures

    def _read_gradient(self, gradient: Gradient, figures: Figures) -> None:
        sample, reading = figures.sample, gradient.reading
        norm = math.sqrt(_sum(gradient.squares))
        if reading.scale is not None:
            sample.loss_scale = settle(reading.scale.factor)
            if not math.isfinite(norm):
                # Logged once for each micro-batch, one skip shows in several readings.
                sample.skipped, self._last_skip = (
                    reading.scale.updates != self._last_skip,
                    reading.scale.updates,
                )
                return
        if reading.unknown_scale:
            sample.skipped = not math.isfinite(norm)
            message = "a gradient figure is absent: there are several GradScalers. Pass yours as scaler=."
            self._health.guard("gradients").say_once("scaler", message)
            return
        if gradient.selection is not self._selection:
            self._select(gradient.selection)
        by_layer = gradient.selection.names.by_layer(gradient.squares)
        sample.gradients = Layers(
            self._layers, np.sqrt(by_layer if self._places is None else by_layer[self._places])
        )
        sample.gradient_norm, sample.updated, sample.without_gradient = norm, gradient.updated, self._without
        sample.gradients_kept = settle(reading.kept) > 0
        sample.gradient_cosine = self._turn(reading.direction)
        if gradient.whole:
            figures.gradient = gradient

    def _select(self, selection: Selection) -> None:
        names = selection.names
        present = names.by_layer(selection.present.astype(float)) > 0
        trainable = names.by_layer(selection.trainable.astype(float)) > 0
        self._selection = selection
        self._places = None if present.all() else np.flatnonzero(present)
        layers = tuple(names.layers[place] for place in np.flatnonzero(present))
        self._layers = self._layers if layers == self._layers else layers
        self._without = tuple(names.layers[place] for place in np.flatnonzero(trainable & ~present))

    def _turn(self, direction: Floats | None) -> float | None:
        before, self._direction = self._direction, None
        if direction is None or not 0 < (length := math.sqrt(_sum(direction * direction))) < math.inf:
            return None
        self._direction = (direction, length)
        if before is None or len(before[0]) != len(direction):
            return None
        return float(_sum(direction * before[0])) / (length * before[1])

    def _trace(self, step: Step, gradient: Gradient | None, figures: Figures) -> None:
        """Find where NaN or infinity came from. After the first bad step, all layers may be infected."""
        sample = figures.sample
        before = step.weights_before or (step.sampled.weights if step.sampled else None)
        bad_before = before.first_nonfinite() if before else None
        bad_after = step.weights_after.first_nonfinite() if step.weights_after else None
        sample.nonfinite_weights = bad_before is not None or bad_after is not None
        if sample.loss is not None and not math.isfinite(sample.loss):
            figures.nonfinite += ("loss",)
        if sample.gradient_norm is not None and not math.isfinite(sample.gradient_norm):
            figures.nonfinite += ("gradient",)
        if sample.nonfinite_weights:
            figures.nonfinite += ("weight",)
        bad = bool(figures.nonfinite)
        if (bad and not self._was_bad) or sample.skipped:
            sample.sound_weights = before is not None and bad_before is None
            if bad_before is not None:
                sample.origin = Origin("weight", bad_before)
            elif figures.activations and figures.activations.origin:
                sample.origin = figures.activations.origin
            elif gradient is not None and sample.loss is not None and math.isfinite(sample.loss):
                sample.origin = _backward_origin(gradient)
        elif bad and before is not None and bad_before is None and figures.activations:
            sample.origin = figures.activations.origin  # the weights are sound, so the evidence is too
        self._was_bad = bad


def _read_sampled(step: Step, figures: Figures) -> None:
    sampled, sample = step.sampled, figures.sample
    assert sampled is not None
    figures.new_round, figures.sampled = sampled.full, True
    if sampled.activations is not None:
        figures.activations = sampled.activations.figures()
        rms = figures.activations.rms
        sample.activation_rms = Layers(tuple(rms), np.array(list(rms.values())))
    if sampled.dead_units is not None:
        sample.dead_units = sampled.dead_units.figures()
    if sampled.weights is not None:
        sample.weight_norms = sampled.weights.figures()
    if sampled.update is not None:
        sample.update_ratios = sampled.update.figures()


def _backward_origin(gradient: Gradient) -> Origin | None:
    names, finite = gradient.selection.names, np.isfinite(gradient.squares)
    first = next((position for position in gradient.reading.fired if not finite[position]), None)
    if has_peers() and first == gradient.reading.fired[0]:
        return None  # NaN in another rank's forward pass looks just the same
    return None if first is None else Origin("backward", names.layers[names.owners[first]])
