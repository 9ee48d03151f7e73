"""vanishing_gradients: too little gradient reaches some layers, or the whole model."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Cause, Detector, Finding, Reasons, listed
from gradlens_otel.detectors.reasons import closed_activation, rate_jumped
from gradlens_otel.records import Floats, Sample

_NO_LOSS = 1e-6
_OWN_FALL = 10.0
_FORGIVING = 0.75  # share of a streak that is left after a normal step
_ONE_GAP, _NEXT_LAYER = 0.6, 100  # share of the whole fall between two layers; times `share`
_MOSTLY_DEAD, _FEW_LAYERS, _DECADES = 0.8, 3, 3


@dataclass
class Vanishing(Detector):
    """One layer with a tiny gradient is common. It counts if it fades with depth, or once had more."""

    share: float = 1e-4  # of the largest layer's norm, or for the whole model of its highest usual norm
    fall: float = 1000.0  # of a layer's share
    steps: int = 100

    def __post_init__(self) -> None:
        self._whole: Finding | None = None
        self._partial: Finding | None = None
        self._count = self._length = self._whole_onset = self._version = 0
        self._since: tuple[int, int] | None = None  # count and step
        self._best_shares: Floats = np.empty(0)

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        self._count += 0 if past.row is None else past.span
        if past.layers.version != self._version:
            self._version = past.layers.version
            self._judge_layers(sample.step, past)
        if (norm := past.gradient) is not None:
            if norm < self.share * past.gradient_highest and not _is_solved(past):
                self._judge_whole(norm, sample.step, past)
            elif self._length:
                self._length = int(min(self._length, self.steps) * _FORGIVING)
                if not self._length:
                    self._whole = None
        return self._partial or self._whole

    def _judge_whole(self, norm: float, step: int, past: Baselines) -> None:
        if not self._length:
            self._whole_onset = step
        self._length += past.span
        if self._length >= self.steps and self._whole is None:
            loss = "" if past.loss is None else f", with the loss at {past.loss:.4g}"
            fell = f"The gradient norm fell from {past.gradient_highest:.3g} to {norm:.3g}"
            message = f"{fell} by step {self._whole_onset:,}{loss}."
            self._whole = Finding("warning", self._whole_onset, message, None, norm, step)

    def _judge_layers(self, step: int, past: Baselines) -> None:
        layers = past.layers
        largest = np.fmax.reduce(layers.median, initial=0.0)
        if not largest > 0:
            return
        shares = layers.median / largest
        if len(self._best_shares) != len(shares):
            self._best_shares = shares
        self._best_shares = np.fmax(self._best_shares, shares)
        tiny = (shares < self.share) & (shares > 0)  # no gradient at all is not_learning
        # A share also falls when another layer's gradient grows, and then that layer is the one in trouble.
        gaps = np.diff(np.sort(np.log(shares[shares > 0])))
        small = layers.median[0] < self.share or gaps.max(initial=0) < _ONE_GAP * gaps.sum()
        with_depth = len(shares) > 2 and tiny[0] and shares[1] < _NEXT_LAYER * self.share and small
        fell = (shares * self.fall < self._best_shares) & (layers.median * _OWN_FALL < layers.highest)
        faded = np.flatnonzero(tiny if with_depth else tiny & fell)
        if not len(faded) or past.fitted:
            self._since = self._partial = None
            return
        self._since = self._since or (self._count, step)
        if self._partial is None and self._count - self._since[0] >= self.steps:
            faded = faded[np.argsort(shares[faded])] if with_depth else faded[::-1]
            names, least = [layers.names[column] for column in faded], float(shares[faded].min())
            little = f"as little as {least:.0e} of the largest layer's"
            message = f"Gradients in {listed(names)} have been {little} since step {self._since[1]:,}."
            self._partial = Finding("warning", self._since[1], message, names[0], least, step)

    causes: ClassVar = {
        "fades_with_depth": Cause(
            "The gradient vanishes with depth: each layer shrinks it, as saturating sigmoid or tanh layers do.",
            "Add residual connections or normalisation, use ReLU or GELU, and check the initialisation.",
        )
    }

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        if any(share >= _MOSTLY_DEAD for share in evidence.last_of("dead_units").values()):
            yield "dead_units", "Most of the units that feed some layer never fire."
        norms = np.array([norm for norm in evidence.last_of("gradient_norm").values() if 0 < norm < np.inf])
        if len(norms) > _FEW_LAYERS:
            gains = np.diff(np.log10(norms))
            if gains.sum() > _DECADES and gains.max() < gains.sum() / 2:
                fall = 10 ** gains.sum()
                yield "fades_with_depth", f"From the last layer to the first, it falls {fall:.0e}-fold."
        yield from rate_jumped(evidence)
        yield from closed_activation(evidence)


def _is_solved(past: Baselines) -> bool:
    """A policy that has mastered its task, or has seen no reward yet, has nothing to learn from."""
    no_loss = past.loss is not None and abs(past.loss) < _NO_LOSS
    return past.fitted or past.task.training == "reinforcement" or no_loss
