"""dead_units: most of the units that feed a layer never fire."""

from dataclasses import dataclass

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.detectors.finding import Detector, Finding, Reasons, listed
from gradlens_otel.detectors.reasons import rate_jumped
from gradlens_otel.records import Sample, named

_IN_A_POLICY = 0.95  # a good policy keeps to few states, in which most units are silent
_STAYS_DEAD, _NEAR_WORST = 0.8, 0.1  # share of the limit; distance from the highest share


@dataclass
class DeadUnits(Detector):
    """Deep ReLU networks start with many silent units, so a moderate share counts only if it grew."""

    share: float = 0.5
    rise: float = 0.35  # over the layer's lowest share
    severe_share: float = 0.8  # counts even if it was always so

    def __post_init__(self) -> None:
        self._lowest: dict[str, float] = {}
        self._dead: dict[str, float] = {}
        # A share covers a window of steps, which begins with the first round after the layer's last share.
        self._began: dict[str, int | None] = {}
        self._alive: dict[str, int] = {}  # where the last window began that found the layer well
        self._first: int | None = None

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if self._first is None:
            self._first = sample.step
        if sample.new_round:
            self._began = {layer: step or sample.step for layer, step in self._began.items()}
        if (shares := sample.layers.get("dead_units")) is None:
            return self._finding
        for layer, share in shares.as_dict().items():
            lowest = self._lowest[layer] = min(self._lowest.get(layer, 1.0), share)
            limit = min(max(self.share, lowest + self.rise), self.severe_share)
            if past.task.training == "reinforcement":
                limit = max(limit, _IN_A_POLICY)
            began, self._began[layer] = self._began.get(layer, self._first) or sample.step, None
            if share <= (lowest + limit) / 2:
                self._alive[layer] = began
            if share >= (_STAYS_DEAD * limit if layer in self._dead else limit):
                self._dead[layer] = share
            else:
                self._dead.pop(layer, None)
        if not self._dead:
            self._finding = None
            return None
        if self._finding is None:
            # A dead layer silences those after it, so among the worst the first is the cause.
            worst = max(self._dead.values())
            layers = sorted(self._dead, key=lambda layer: self._dead[layer] < worst - _NEAR_WORST)
            others = f", as have many of those feeding {listed(layers[1:])}" if layers[1:] else ""
            stopped = f"of the units feeding {named(layers[0])} have stopped firing"
            message = f"{self._dead[layers[0]]:.0%} {stopped} by step {sample.step:,}{others}."
            self._finding = Finding("warning", self._alive.get(layers[0], self._first), message, layers[0])
        self._finding.worsen(max(self._dead.values()), sample.step)
        return self._finding

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        yield from rate_jumped(evidence)
        yield "dead_units", ""
