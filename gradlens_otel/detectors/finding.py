"""What a detector is, and what it says."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypedDict

import numpy as np

from gradlens_otel.catalog import Severity
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.records import Layers, Origin, Sample, named

Reasons = Iterator[tuple[str, str]]  # the name of a cause, and a sentence, which is empty if others say it


class Clues(TypedDict, total=False):
    """What a detector saw, for programs to read. It is stored among the incident's facts."""

    symptom: str  # which of its detector's signs showed
    origin: Origin
    phase: str
    best_step: int  # of the objective; its own checkpoint is the one to go back to
    location: str  # a line of the user's code, which only the full message gives


class Cause(NamedTuple):
    summary: str
    remedy: str


@dataclass(slots=True)
class Finding:
    """Trouble that a detector sees. The incident lasts while it returns the same object, or an equal one."""

    severity: Severity
    step: int  # the onset
    summary: str  # begins the message, and holds no path
    layer: str | None = None
    peak: float | None = None
    peak_step: int | None = None
    fatal: bool = False  # the run cannot recover, so this pages even if its cause already did
    clues: Clues = field(default_factory=Clues)

    @property
    def facts(self) -> dict[str, object]:
        return {"summary": self.summary, **self.clues}

    def worsen(self, value: float, step: int) -> None:
        if self.peak is None or value > self.peak:
            self.peak, self.peak_step = value, step


class Limits(NamedTuple):
    loss: float = math.inf
    gradient_norm: float = math.inf
    layers: Layers = Layers((), np.empty(0))  # of each one's gradient norm


class Detector:
    """A dataclass whose arguments are its thresholds."""

    causes: ClassVar[Mapping[str, Cause]] = {}  # those that it alone names

    def observe(self, sample: Sample, past: Baselines) -> Finding | None:
        return None

    def conclude(self, step: int, past: Baselines) -> Finding | None:
        """At the run's end: trouble that was waiting for more evidence, which will not come."""
        return None

    def limits(self, past: Baselines) -> Limits:
        """Those above which the next step may count toward a page."""
        return Limits()

    @staticmethod
    def reasons(evidence: Evidence) -> Reasons:
        """The causes that an incident's evidence supports, likeliest first."""
        return iter(())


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
