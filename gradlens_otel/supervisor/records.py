"""What the parent and its forks hand each other."""

from dataclasses import dataclass, field
from typing import Any

from gradlens_otel.notes import Note


@dataclass(frozen=True)
class Start:
    """How the command is started."""

    name: str | None = None  # of the run, once it is known
    checkpoint: str | None = None
    must_resume: bool = False  # a start from scratch would overwrite checkpoints, and can be told
    had_checkpoints: bool = False
    resumes_stored: bool = False  # the first start went on with a run that was in the store
    restarts: int = 0
    failures: tuple[tuple[str, int], ...] = ()  # so far: what each was, and its step
    settings: dict[str, Any] = field(default_factory=dict)  # of the last monitor, which a script may choose


@dataclass
class Exit:
    """How one start of the command ended."""

    folder: str
    pid: int
    status: int  # below 0, a signal's number
    notes: list[Note]
    alive: set[int] = field(default_factory=set)  # processes that outlived the command
    stopped: bool = False  # by a person or a scheduler
    trouble: list[Any] | None = None  # for which the parent ended it
    stacks: dict[int, str] = field(default_factory=dict)
    out_of_memory: bool = False

    @property
    def crashed(self) -> bool:
        return bool(self.status) and not self.stopped

    @property
    def statuses(self) -> dict[int, int]:
        """Of every process whose status is known."""
        told = {int(pid): status for note in self.notes for pid, status in note.statuses.items()}
        return told | {self.pid: self.status}

    @property
    def monitors(self) -> list[Note]:
        """The last of each process."""
        return list({note.pid: note for note in self.notes if note.kind == "monitor"}.values())


@dataclass(frozen=True)
class Decision:
    start: Start | None = None  # of the next attempt
    gave_up: bool = False
