"""What a detector is, and what it says."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypedDict

from gradlens_otel.catalog import Severity
from gradlens_otel.detectors.baselines.loss_history import LossHistory
from gradlens_otel.detectors.baselines.past import Baselines
from gradlens_otel.detectors.evidence import Evidence
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.records import Activity, Origin, Recompiles, Sample, named

if TYPE_CHECKING:
    from gradlens_otel.detectors.baselines.excursion import Excursion

USUAL_TIME_LIMIT = 600.0  # seconds
Reasons = Iterator[tuple[str, str]]  # the name of a cause, and a sentence, which is empty if others say it
_MOST_LISTED = 3


class Clues(TypedDict, total=False):
    """What a detector saw, for programs to read. It is stored among the incident's facts."""

    symptom: str  # which of its detector's signs showed
    origin: Origin
    sighting: str  # sentences on where it began. Those of the step's batch and operation take their place
    phase: str
    best_step: int  # of the objective; its own checkpoint is the one to go back to
    parts: dict[str, list[float]]  # each one's seconds in a step, before and since
    pace: list[float]  # the same for the whole step
    recompiles: Recompiles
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


class Detector:
    """A dataclass whose arguments are its thresholds. It overrides the events that it needs."""

    causes: ClassVar[Mapping[str, Cause]] = {}  # those that it alone names
    on_the_clock: ClassVar[bool] = False  # it gets `on_tick`, and never starts again
    # Fields of `Sample`. `on_step` is not called until a sample has one of them, or another event has come.
    waits_for: ClassVar[tuple[str, ...]] = ()
    high: "Excursion | None" = None  # the rise that it is counting, which casts doubt before an incident
    doubt: str | None = None  # why its silence proves nothing at this moment
    _finding: Finding | None = None  # the open one

    @property
    def time_limit(self) -> float:
        """Of one that runs on the clock: the seconds for which it lets the loop be silent."""
        return USUAL_TIME_LIMIT

    def on_step(self, sample: Sample, past: Baselines) -> Finding | None:
        return None

    def on_tick(self, now: float, activity: Activity, step: int) -> Finding | None:
        return None

    def on_bad_weights(self, origin: Origin, step: int, past: Baselines) -> Finding | None:
        """A look at the weights between two steps has found NaN or infinity."""
        return None

    def on_resume(self, history: LossHistory, step: int, known: bool, blown_up: bool) -> None:
        """The coming sample is `step`, which is the run's own count if that is `known`."""

    def on_restart(self, attempts: Sequence[Attempt], by_launcher: bool) -> Finding | None:
        """The last of `attempts` is this process's, and has made its first step."""
        return None

    def on_end(self, step: int, past: Baselines) -> Finding | None:
        """Gives trouble that was waiting for more evidence, which will not come."""
        return None

    def state(self) -> dict[str, Any]:
        """What the run's next process should know, as JSON, under names of its own."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """`state` holds that of all detectors, and may lack this one's."""

    @classmethod
    def reasons(cls, evidence: Evidence) -> Reasons:
        """The causes that an incident's evidence supports, likeliest first."""
        return ((cause, "") for cause in cls.causes)


def times(value: float, usual: float) -> str:
    """A ratio as people say it: 2.5x, 340x, 1e+12x."""
    ratio = value / usual if usual > 0 else math.inf
    if ratio == math.inf:
        return "many times"
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:,.0f}x" if ratio < 1e6 else f"{ratio:.0e}x"


def listed(layers: Sequence[str]) -> str:
    """Up to three layers by name, and a count of the rest."""
    more = len(layers) - _MOST_LISTED
    shown = [*map(named, layers[:_MOST_LISTED]), *([f"{more} more"] if more > 0 else [])]
    return shown[0] if len(shown) == 1 else f"{', '.join(shown[:-1])} and {shown[-1]}"
