"""How a run stands, as its readers see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradlens_otel.catalog import Kind, Level, Metric, Severity, State
from gradlens_otel.records.layers import Series
from gradlens_otel.records.sample import (
    Sample,
)


class StopTraining(Exception):
    """Raise this from an `on_incident` callback, and it comes out of `log()`."""


@dataclass(frozen=True)
class Incident:
    """Something that went wrong in a run."""

    kind: Kind
    severity: Severity
    step: int  # the onset
    detected_step: int
    message: str
    layer: str | None = None
    resolved_step: int | None = None
    peak: float | None = None  # the worst value of the figure that was judged
    peak_step: int | None = None
    number: int = 0  # counts a run's incidents from 1, and stays the same as one changes
    checkpoint_step: int | None = None  # of the last healthy checkpoint before it
    checkpoint_path: str | None = None


# unchecked: nobody has looked, or could. missing: it was never found, as when it is on another host.
# incomplete: it is being written, or that was cut short.
FileState = Literal["unchecked", "present", "missing", "incomplete", "overwritten", "deleted"]
# state: the weights and an optimizer's state. unknown: the user has named it, and we did not see it saved.
Holds = Literal["unknown", "weights", "state"]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that the run saved. It is healthy if no blow-up or bad resume had begun by then."""

    step: int
    path: str
    healthy: bool
    time: float  # seconds since 1970
    file: FileState = "unchecked"
    holds: Holds = field(default="unknown", repr=False, compare=False)
    stamp: str = field(default="", repr=False, compare=False)  # private: what the file was when it was saved

    @property
    def lost(self) -> bool:
        return self.file in ("incomplete", "overwritten", "deleted")


@dataclass(frozen=True)
class Failure:
    """The exception that ended a run, or the signal that killed it."""

    type: str
    message: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True)
class Verdict:
    """How a run stands. `healthy` is given only on evidence that is current."""

    level: Level
    headline: str
    detail: str = ""
    incident: int | None = None  # the number of the one that it speaks of
    failure: Failure | None = None
    checkpoint: str | None = None  # the path of the last healthy one

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.headline}.", self.detail, str(self.failure or "")]))


NO_VERDICT = Verdict("unknown", "Not known to be healthy", "The monitor does not answer.")


@dataclass(frozen=True)
class Identity:
    """Which process of which run this is."""

    run: str
    host: str
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    attempt: int = 0
    labels: dict[str, str] = field(default_factory=dict, hash=False)  # the user's own


class Change(NamedTuple):
    """An incident has opened, become graver or ended."""

    incident: Incident
    news: bool  # it has not merely ended
    verdict: Verdict  # the run's, after it
    cause: tuple[str, str] | None = None  # the likely one's name and summary
    inherited: bool = False  # an earlier attempt opened it, so its `resolved_step` is that one's last

    @property
    def ending(self) -> str:
        return (
            "is over since the restart"
            if self.inherited
            else f"ended at step {self.incident.resolved_step:,}"
        )


class Update(NamedTuple):
    """What has happened since the last update. The snapshot shows it already."""

    samples: Sequence[Sample]
    changes: Sequence[Change]


@dataclass(frozen=True)
class Snapshot:
    """All that readers see, at one moment. A metric with no series is absent; values may be non-finite."""

    state: State
    series: Mapping[Metric, Series]
    incidents: tuple[Incident, ...] = ()
    verdict: Verdict = NO_VERDICT
    redacted: Mapping[str, str] = field(default_factory=dict)  # each message and detail, without its paths
    left_to_parent: bool = False  # `gradlens-otel run` will tell of the run's end, or restart it
