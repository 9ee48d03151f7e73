"""router_collapse: a mixture of experts sends nearly all tokens to the same few."""

from dataclasses import dataclass
from typing import ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Cause, Detector, Finding, listed
from gradlens_otel.records import Sample

# Steps in which the tokens of an untrained model may still look all alike, so that its routers crowd.
_YOUNG = 100
_STAYS_OPEN = 0.8  # times `share`


@dataclass
class RouterCollapse(Detector):
    share: float = 0.8  # of the way from an even load to a total collapse
    samples: int = 3
    waits_for = ("layers",)

    def __post_init__(self) -> None:
        self._crowded: dict[str, tuple[int, int]] = {}  # samples in a row, and their onset
        self._sampled = 0

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if (found := sample.layers.get("expert_concentration")) is None or sample.step < _YOUNG:
            return self._finding
        shares, least = found.as_dict(), self.share * (_STAYS_OPEN if self._finding else 1)
        crowded = (layer for layer, share in shares.items() if share > least)
        streaks = ((layer, self._crowded.get(layer, (0, self._sampled + 1))) for layer in crowded)
        self._crowded = {layer: (count + 1, onset) for layer, (count, onset) in streaks}
        self._sampled = sample.step
        layers = [one for one, (count, _) in self._crowded.items() if count >= self.samples]
        layers.sort(key=shares.__getitem__, reverse=True)
        if not layers:
            self._finding = None
        elif self._finding is None:
            onset = self._crowded[layers[0]][1]
            message = (
                f"The router of {listed(layers)} sends nearly all tokens to the same experts by step {sample.step:,}: "
                f"it is {shares[layers[0]]:.0%} of the way from an even load."
            )
            self._finding = Finding("warning", onset, message, layers[0], shares[layers[0]], sample.step)
        return self._finding

    causes: ClassVar = {
        "unbalanced_router": Cause(
            "Nothing keeps the experts' load even, so the others get no tokens and do not learn.",
            "Check that the balancing loss is in the total, or the sign of the bias's update; add a router z-loss.",
        )
    }
