"""What a run hands to the store."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from gradlens_otel.history.store.tables import StepTable
from gradlens_otel.records import Checkpoint, Facts, Identity, Incident

Recording: TypeAlias = Mapping[str, StepTable]  # by series


class Module(NamedTuple):
    name: str
    type: str
    parameters: int  # its own, without its children's
    trainable: int


@dataclass(frozen=True)
class Attempt:
    """One process's part of a run."""

    run: str
    rank: int
    world_size: int
    host: str
    version: str
    shape: str  # a digest of the parameters' names and shapes
    started: float  # seconds since 1970
    updated: float
    state: str = "running"
    number: int = 0  # counts from 1 within a file
    continues: int | None = None  # the attempt that this one resumes
    counts_on: bool = False  # its steps go on from that one's, and do not start again from 1
    first_step: int | None = None
    last_step: int | None = None
    goodput: float | None = None
    redone_steps: int = 0
    heartbeat: float | None = None  # the most seconds between two writes; release 0.1 does not say
    stall_limit: float | None = None  # in seconds; format 1 does not say
    error_type: str | None = None  # of the exception that a failed attempt ended with
    error_message: str | None = None
    doubt: str | None = None  # why the absence of incidents proves nothing
    training: str | None = None  # its kind; release 0.1 does not say
    annealed: bool = False
    objective: str | None = None
    objective_value: float | None = None
    settings: dict[str, str] = field(default_factory=dict)  # of the optimizer, and the monitor's plain ones
    labels: dict[str, str] = field(default_factory=dict)
    lost_seconds: dict[str, float] = field(default_factory=dict)  # by reason, since the run first started
    part_seconds: dict[str, float] = field(default_factory=dict)  # of this attempt
    time_facts: dict[str, float | str] = field(default_factory=dict)  # the fields of `TimeFacts`
    batch_digests: dict[str, int] = field(default_factory=dict)  # of some first batches, with their steps
    epochs: bool = False  # the run has been through all of its data
    notes: dict[str, str] = field(default_factory=dict)  # by topic: how it compares with the attempt before

    # By `gradlens-otel run`, once the process is gone.
    restart_cause: str | None = None  # crash, stall or blowup, if the command was started again
    restart_step: int | None = None  # of the checkpoint that it was given
    restart_checkpoint: str | None = None
    lost_steps: int | None = None
    not_restarted: str | None = None  # a sentence on why it gave up
    stack: str | None = None  # of all threads, from a hang

    @classmethod
    def of(cls, identity: Identity, version: str, now: float, shape: str = "") -> "Attempt":
        who = (identity.run, identity.rank, identity.world_size, identity.host)
        return cls(*who, version, shape, started=now, updated=now, labels=identity.labels)


class Past(NamedTuple):
    """What a process needs to carry on from the last one."""

    attempt: Attempt
    first_step: int  # of the attempts that led to it
    started: float
    baselines: dict[str, Any]
    later: StepTable  # the steps that were stored after the baselines
    incidents: list[Incident]
    facts: dict[int, Facts]  # of each, by its number
    checkpoints: list[Checkpoint]


@dataclass
class Batch:
    """Written in one transaction, unless it is a large backlog."""

    attempt: Attempt
    tables: list[tuple[str, StepTable]] = field(default_factory=list)
    incidents: dict[int, tuple[Incident, Facts]] = field(default_factory=dict)
    recordings: dict[int, Recording] = field(default_factory=dict)
    checkpoints: dict[float, Checkpoint] = field(default_factory=dict)
    marks: list[tuple[int, int, Mapping[str, object]]] = field(default_factory=list)  # number, step, tags
    baselines: Mapping[str, Any] | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # of `save_batches`, by name

    def absorb(self, later: "Batch") -> None:
        self.attempt, self.baselines = later.attempt, later.baselines or self.baselines
        self.tables += later.tables
        self.marks += later.marks
        self.incidents |= later.incidents
        self.recordings |= later.recordings
        self.checkpoints |= later.checkpoints
        self.files |= later.files

    def shed(self, most_bytes: int, most_entries: int) -> bool:
        """Keep within bounds while the disk takes nothing. True if the oldest figures had to go."""
        count = len(self.tables) + len(self.recordings)
        size = sum(table.values.nbytes for _, table in self.tables)
        while size > most_bytes or len(self.tables) > most_entries:
            size -= self.tables.pop(0)[1].values.nbytes
        while (
            sum(table.values.nbytes for one in self.recordings.values() for table in one.values())
            > most_bytes
        ):
            del self.recordings[next(iter(self.recordings))]
        while len(self.files) > 1 and sum(map(len, self.files.values())) > most_bytes:
            del self.files[next(iter(self.files))]
        del self.marks[:-most_entries]
        for entries in (self.incidents, self.checkpoints):
            for key in list(entries)[:-most_entries]:
                entries.pop(key)  # type: ignore[call-overload]
        return len(self.tables) + len(self.recordings) < count
