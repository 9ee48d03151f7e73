"""attention_growth: a layer's logits keep growing far past the run's own past, while its attention narrows."""

from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Cause, Detector, Finding
from gradlens_otel.records import Sample, named

_SAMPLES = 3


@dataclass
class AttentionGrowth(Detector):
    """Pretrained models have logits of 60 and heads with no entropy, so neither size nor sharpness counts alone."""

    least_logit: float = 64.0
    factor: float = 4.0  # over the layer's first
    entropy_share: float = 0.3
    doubling_steps: int = 2000  # below twice `least_logit`, the logits must have doubled within as many steps
    waits_for = ("layers",)

    def __post_init__(self) -> None:
        self._began = 0
        self._latest: dict[str, deque[tuple[float, float]]] = {}
        self._first: dict[str, tuple[float, float]] = {}
        self._calm: dict[str, int] = {}  # the last step at which each was under half of `least_logit`

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if not sample.layers or (logits := sample.layers.get("attention_logit_max")) is None:
            return self._finding
        grown, self._began = {}, self._began or sample.step
        entropies = sample.layers["attention_entropy"].values.tolist()
        for layer, *pair in zip(logits.names, logits.values.tolist(), entropies, strict=True):
            (latest := self._latest.setdefault(layer, deque(maxlen=_SAMPLES))).append((pair[0], pair[1]))
            if len(latest) < _SAMPLES:
                continue
            logit, entropy = map(median, zip(*latest, strict=True))
            first, first_entropy = self._first.setdefault(layer, (logit, entropy))
            if logit < self.least_logit / 2:
                self._calm[layer] = sample.step
            fast = sample.step - self._calm.get(layer, -self.doubling_steps) < self.doubling_steps
            least = max(self.least_logit * (1 if fast else 2), self.factor * first)
            least /= 2 if self._finding else 1
            if logit > least and (self._finding or entropy < min(self.entropy_share, first_entropy)):
                grown[layer] = (logit, entropy)
        if not grown:
            self._finding = None
            return None
        layer = max(grown, key=grown.__getitem__)
        if self._finding is None:
            (first, first_entropy), (logit, entropy) = self._first[layer], grown[layer]
            message = (
                f"The largest attention logit of {named(layer)} grew from {first:.3g} to {logit:,.0f} by step "
                f"{sample.step:,}, and its entropy fell from {first_entropy:.0%} to {entropy:.0%} of uniform."
            )
            self._finding = Finding("warning", self._calm.get(layer, self._began), message, layer)
        self._finding.worsen(grown[layer][0], sample.step)
        return self._finding

    causes: ClassVar = {
        "attention_logits": Cause(
            "Queries and keys are growing without bound, which stalls the loss and may then break it.",
            "Lower the learning rate, or add QK-norm, a cap on the logits, or weight decay on those projections.",
        )
    }
