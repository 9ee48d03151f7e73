"""Finds where NaN or infinity came from. After the first bad step, all layers may be infected."""

import math

from gradlens_otel.collectors.finite_check import FiniteCheck
from gradlens_otel.collectors.signals.weights import WeightNorms
from gradlens_otel.collectors.step import Step
from gradlens_otel.records import Operation, Origin, Sample
from gradlens_otel.torch_access.hooks.internals import has_peers
from gradlens_otel.worker.gradient import Gradient


class NanOriginFinder:
    def __init__(self) -> None:
        self._was_bad = False
        self._statistics: Origin | None = None  # ruined running statistics, which stay so until seen sound

    def trace(self, step: Step, gradient: Gradient | None, sample: Sample) -> None:
        """A sample comes with what its activations suggest as the origin, which stands only on sound weights."""
        suggested, sample.origin = sample.origin, None
        if sample.loss is not None and not math.isfinite(sample.loss):
            sample.nonfinite += ("loss",)
        if sample.gradient_norm is not None and not math.isfinite(sample.gradient_norm):
            sample.nonfinite += ("gradient",)
        sound, ruined = False, None
        if step.weights_before or step.weights_after or step.sampled:
            sound, ruined = self._read_weights(step, sample)
        if (sample.nonfinite and not self._was_bad) or sample.skipped:
            sample.sound_weights, sample.origin = sound, ruined or _of_operation(step) or suggested
            finite_loss = sample.loss is not None and "loss" not in sample.nonfinite
            if sample.origin is None and gradient and finite_loss:
                sample.origin = _backward_origin(gradient, has_peers() or bool(_operation_in(step)))
        elif sample.nonfinite and sound:
            sample.origin = suggested
        self._was_bad = bool(sample.nonfinite)
        if self._statistics and not sample.nonfinite:
            sample.nonfinite_weights, sample.origin = True, self._statistics

    def _read_weights(self, step: Step, sample: Sample) -> tuple[bool, Origin | None]:
        """Whether the weights were seen sound before the update, and where they were not."""
        seen = (step.weights_before, *step.sampled)
        before = next((one for one in seen if isinstance(one, FiniteCheck | WeightNorms)), None)
        ruined = before and before.first_nonfinite("weight")
        if ruined or (step.weights_after and step.weights_after.first_nonfinite("weight")):
            sample.nonfinite_weights = True
            sample.nonfinite += ("weight",)
        for check in (*seen, step.weights_after):
            if isinstance(check, FiniteCheck) and check.places[-1].source == "statistics":
                self._statistics = check.first_nonfinite("statistics")
        return before is not None and not ruined, ruined or None


def _operation_in(step: Step) -> Operation | None:
    return next((look.operation for look in step.looks if look.step == step.number), None)


def _of_operation(step: Step) -> Origin | None:
    found = _operation_in(step)
    if found is None or found.layer is None:
        return None
    return Origin("backward" if found.backward else "input" if found.outside else "forward", found.layer)


def _backward_origin(gradient: Gradient, may_be_outside: bool) -> Origin | None:
    names, first = gradient.selection.names, gradient.first_bad()
    if math.isfinite(gradient.squares[first]) or (may_be_outside and first == gradient.reading.fired[0]):
        return None  # NaN from the loss function, or from another rank's forward pass, looks just the same
    return Origin("backward", names.layers[names.owners[first]])
