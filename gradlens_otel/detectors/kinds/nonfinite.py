"""nonfinite: NaN or infinity, and a loss scaler that cannot find a scale."""

import math
from collections import deque
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gradlens_otel.catalog import LOSS_SCALE, SEVERITIES, Severity
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Clues, Detector, Finding, Reasons
from gradlens_otel.detectors.reasons import blow_up, odd_ranks, rate_jumped
from gradlens_otel.records import Facts, Origin, Sample, named

_ORIGINS = {
    "weight": "first in the weights of {}",
    "input": "first in the input of {}",
    "forward": "first in the output of {}",
    "backward": "first in the backward pass of {}",
    "statistics": "in {}. Training may look fine, but evaluation and checkpoints are ruined",
}
_SEARCH = 64  # skips in which a scaler comes down to 1 from any sensible starting scale
_FALL_SKIPS, _FALL_STEPS = 20, 200  # within which `scale_fall` counts
_FITTED_SHARE, _ROUNDED = 0.02, 0.01  # of the first loss; a loss that a log may round to 0
_WITHOUT_A_NORM = 3  # times `patience`
_UNRECORDED = (
    "The batch was finite. So the bad value arose before that point, in code that needs no gradient and leaves "
    "no trace, such as a transform of the inputs or the labels."
)


def arose_after_the_batch(facts: Facts) -> bool:
    """A bad value came from outside the graph, but not from the data. Only a loader's batch shows the labels."""
    seen, source = facts.get("finite_batch"), (facts.get("origin") or [None])[0]
    if not seen or facts.get("batch", {}).get("rows"):
        return False
    return bool(source == "input" or (seen == "loaded" and (facts.get("operation") or {}).get("outside")))


@dataclass
class NonFinite(Detector):
    """Tells a harmless overflow from a ruined run. It needs no baseline."""

    patience: int = 3  # non-finite steps in a row
    skips: int = 8  # in a row, once the scaler has found a scale
    least_scale: float = 1.0  # below this, scaling makes gradients smaller, and they still overflow
    scale_fall: float = 4096.0  # over the last 20 skips, if they came within 200 steps
    recovery: int = 20

    def __post_init__(self) -> None:
        self._streak = self._skips = self._calm = self._onset = 0
        self._origin: Origin | None = None
        self._statistics: Origin | None = None  # while it is only those that are ruined
        self._gravity = (0, False, False)  # of the open finding, which only ever becomes graver
        self._scale_found = False
        self._zeros = self._zeros_onset = 0
        self._last_loss = 0.0
        self._scales: deque[tuple[int, float]] = deque(maxlen=_FALL_SKIPS)

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        loss = sample.loss is not None and past.loss is None
        gradient = sample.gradient_norm is not None and not math.isfinite(sample.gradient_norm)
        if not sample.is_live and sample.loss:  # a log's loss that hides no NaN
            self._zeros, self._last_loss = 0, sample.loss
        elif not sample.is_live and sample.loss == 0 and (hidden := self._hidden(sample, past)):
            return hidden
        if not (loss or gradient or sample.skipped or sample.nonfinite_weights):
            if sample.gradient_norm is not None or sample.loss is not None:
                self._scale_found = True
                self._streak = self._skips = 0
                if self._finding is not None:
                    self._calm += 1
                    if self._calm >= self.recovery:
                        self._finding = None
            return self._finding

        if not (self._streak or self._skips):
            self._onset, self._origin, self._statistics = sample.step, None, None
        if self._origin is None or self._origin.source == "statistics":
            self._origin = sample.origin or self._origin
        if not sample.nonfinite_weights:
            self._statistics = None
        elif sample.origin is not None and sample.origin.source in ("statistics", "weight"):
            self._statistics = sample.origin if sample.origin.source == "statistics" else None
        self._calm = 0
        self._skips += sample.skipped
        self._streak += loss or gradient or sample.nonfinite_weights
        live = sample.is_live
        what = "The loss" if loss else "The gradient"
        if sample.discarded:
            what = "The loop skips its update when the gradient is not finite. The gradient"
        if sample.nonfinite_weights:
            what = "Running statistics" if self._statistics else "The weights"
            self._raise("critical", f"{what} hold NaN or infinity", live, fatal=True)
        elif self._streak >= self.patience and (loss or live or self._streak >= self._skips_allowed):
            # A log shows no weights, but a loss that stays NaN there means that they are gone.
            self._raise("critical", f"{what} stays NaN or infinite", live, fatal=loss and not live)
        elif sample.skipped:
            if trouble := self._scaler_trouble(sample):
                self._raise("critical", trouble, live)
        else:
            # In a log, an infinite norm beside a finite loss is what a scaler's skip looks like.
            self._raise("warning" if loss or live else "info", f"{what} was NaN or infinite", live)
        if self._finding is not None:
            self._finding.worsen(max(self._streak, self._skips), sample.step)
        return self._finding

    def on_bad_weights(self, origin: Origin, step: int, past: Baselines) -> Finding | None:
        spread = origin.source == "weight" and self._finding and not self._finding.fatal  # it began elsewhere
        sample = Sample(step, time=0.0, nonfinite_weights=True, origin=None if spread else origin)
        return self.on_step(sample, past)

    def _hidden(self, sample: Sample, past: Baselines) -> Finding | None:
        """Transformers' Trainer leaves NaN out of its mean, so a ruined run logs a loss of exactly 0."""
        norm = sample.gradient_norm
        if not past.task.minimises or (norm is not None and 0 < norm < math.inf):
            self._zeros = 0
            return None
        if not self._zeros:
            self._zeros_onset = sample.step
        first = next(iter(past.losses.values), 0.0)
        if norm in (0, None) and self._last_loss < max(_FITTED_SHARE * first, _ROUNDED):
            return None
        self._zeros += 1
        if self._zeros < self.patience * (1 if norm is not None else _WITHOUT_A_NORM):
            return None
        self._onset, self._calm = self._zeros_onset, 0
        self._raise("critical", "The loss is logged as exactly 0, as NaN often is,", live=False)
        return self._finding

    @property
    def _skips_allowed(self) -> int:
        return self.skips if self._scale_found else _SEARCH

    def _scaler_trouble(self, sample: Sample) -> str | None:
        scale = sample.figures.get(LOSS_SCALE.column)
        if self._skips >= self._skips_allowed:
            return f"The loss scaler skipped {self._skips} steps in a row for overflow"
        if scale is None:
            return None
        if self._scale_found:
            self._scales.append((sample.step, scale))
        was = max((old for step, old in self._scales if step > sample.step - _FALL_STEPS), default=scale)
        if scale < self.least_scale or was >= self.scale_fall * scale:
            return f"The loss scale collapsed to {scale:g} and gradients still overflow"
        return None

    def _raise(self, severity: Severity, what: str, live: bool, *, fatal: bool = False) -> None:
        old, origin = self._finding, self._statistics or self._origin
        gravity = (SEVERITIES.index(severity), fatal, fatal and not self._statistics)
        if old is not None and gravity <= self._gravity:
            return
        self._gravity = gravity
        where = "" if origin is None else ", " + _ORIGINS[origin.source].format(named(origin.layer))
        finding = self._finding = old or Finding(severity, self._onset, "")
        finding.severity, finding.fatal, finding.step = severity, fatal, self._onset
        finding.summary = f"{what} {'from' if severity == 'critical' else 'at'} step {self._onset:,}{where}."
        finding.layer, finding.clues = (origin.layer, Clues(origin=origin)) if origin else (None, Clues())
        if origin is None and live:
            finding.clues["sighting"] = "The evidence of where it began is gone."

    causes: ClassVar = {
        "other_rank": Cause(
            "The trouble came from another rank, through the gradient's reduction.",
            "Run `gradlens-otel explain` on the stored run, which compares the ranks' losses.",
        ),
        "overflow": Cause(
            "Values overflow fp16.",
            "Train in bf16, or keep that layer in fp32; normalise or rescale what feeds it.",
        ),
        "unsafe_operation": Cause(
            "An operation gives NaN or infinity for finite input, as log, sqrt or a division does at zero, "
            "or softmax on a row that is all masked.",
            "Guard that operation with an epsilon or a clamp, or leave such rows out. If it is a matrix product, "
            "look for what made its operands huge. If none is named, run that step under gl.diagnose().",
        ),
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        source, layer = evidence.facts.get("origin") or (None, None)
        name = named(layer or "")
        scaled = len(evidence.between(LOSS_SCALE.column)[1]) > 0
        losses = evidence.during("loss")
        bad_loss = len(losses) > 0 and not np.isfinite(losses[0])
        operation = evidence.facts.get("operation") or {}
        if evidence.facts.get("own_loss") is False and not operation.get("backward"):
            operation = {}  # the loss that was logged is finite
        if source == "statistics" and not evidence.rose_before and not operation:
            yield "bad_batch", f"One forward pass is enough to ruin the running statistics of {name}."
            return
        if arose_after_the_batch(evidence.facts):
            yield "unsafe_operation", _UNRECORDED
            yield "bad_batch", ""
            return
        if source == "input":
            yield "bad_batch", f"The input of {name} was not finite as it came from outside the model."
            return
        if operation.get("outside"):
            yield "bad_batch", "That operation takes the labels, or other values from outside the model."
            return
        if not operation:
            yield from odd_ranks(evidence)
        yield from rate_jumped(evidence)
        if evidence.rose_before:
            yield from blow_up(evidence)
        elif source == "weight":
            yield "corrupt_weights", f"The weights of {name} were not finite, though the last gradient was."
        elif scaled and (not bad_loss or np.count_nonzero(~np.isfinite(losses)) > 1 or evidence.output_jump):
            where = f", first in the output of {name}" if source == "forward" else ""
            yield "overflow", f"The run uses a loss scaler, and step after step overflows{where}."
        elif operation:
            yield "overflow" if operation["half"] else "unsafe_operation", ""
        elif not bad_loss and evidence.facts.get("own_loss") is False:
            if not evidence.odd_ranks and len(evidence.own_losses) < 2:
                yield "other_rank", "This rank's own loss was finite."
            yield "unsafe_operation", ""
        elif source == "backward":
            yield "unsafe_operation", f"The loss was finite; the gradient went bad first in {name}."
        elif source == "forward" and layer != next(iter(evidence.last_of("activation_rms")), layer):
            yield "unsafe_operation", f"The first output that was not finite is that of {name}."
        elif bad_loss and evidence.facts.get("sound_weights"):
            yield "bad_batch", "The weights were finite and the steps before calm: only the batch was new."
            yield "unsafe_operation", ""
