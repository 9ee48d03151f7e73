"""replica_drift: data-parallel replicas no longer hold the same weights."""

from dataclasses import dataclass
from typing import ClassVar

from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.finding import Cause, Detector, Finding, listed
from gradlens_otel.records import Sample


@dataclass
class ReplicaDrift(Detector):
    """Replicas apply the same update to the same weights, so they agree bit for bit and there is no threshold."""

    causes: ClassVar = {
        "replicas_parted": Cause(
            "Something changed the weights on some ranks only.",
            "Look for code that treats ranks differently: loading, clipping, the learning rate, a skipped step. "
            "If there is none, test that rank's GPU. Then restart from a checkpoint, which makes all replicas equal.",
        )
    }
    waits_for = ("replication",)

    def __post_init__(self) -> None:
        self._agreed: int | None = None  # the last step at which they did

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        if (found := sample.replication) is None:
            return self._finding
        if not found.layers:
            self._finding, self._agreed = None, found.step
        elif self._finding is None:
            if found.odd_rank is not None:
                who = f"Rank {found.odd_rank} holds other weights than its {len(found.ranks) - 1} fellow replicas"
            elif len(found.ranks) == 2:
                who = f"Rank {found.ranks[0]} and rank {found.ranks[1]} hold different weights"
            else:
                who = f"Several of {len(found.ranks):,} replicas hold different weights"
            since = "" if self._agreed is None else f" They last agreed at step {self._agreed:,}."
            message = f"{who} in {listed(found.layers)} at step {found.step:,}.{since}"
            layer = found.layers[0] if len(found.layers) == 1 else None
            self._finding = Finding("warning", (self._agreed or 0) + 1, message, layer)
        return self._finding
