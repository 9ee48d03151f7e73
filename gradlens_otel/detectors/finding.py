"""What a detector is, and what it says."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gradlens_otel.catalog import Severity
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.records import Sample, named


@dataclass(slots=True)
class Finding:
    """Trouble that a detector sees. It returns the same object at every step for as long as that lasts."""

    severity: Severity
    step: int  # the onset
    message: str
    layer: str | None = None
    peak: float | None = None
    peak_step: int | None = None
    fatal: bool = False  # the run cannot recover, so this pages even if its cause already did

    def worsen(self, value: float, step: int) -> None:
        if self.peak is None or value > self.peak:
            self.peak, self.peak_step = value, step


class Detector(Protocol):
    """A dataclass whose arguments are its thresholds."""

    def observe(self, sample: Sample, past: Baselines) -> Finding | None: ...


def times(value: float, usual: float) -> str:
    """A ratio as people say it: 2.5x, 340x, 1e+12x."""
    ratio = value / usual if usual > 0 else math.inf
    if ratio == math.inf:
        return "many times"
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:,.0f}x" if ratio < 1e6 else f"{ratio:.0e}x"


def listed(layers: Sequence[str]) -> str:
    """Up to three layers by name, and a count of the rest."""
    shown = [*map(named, layers[:3]), *([f"{len(layers) - 3} more"] if len(layers) > 3 else [])]
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"
