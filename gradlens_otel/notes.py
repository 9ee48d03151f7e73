"""What `gradlens-otel run` and the processes of its job tell each other. Both sides import this, so it is light.

The parent puts a `Plan` into the environment. Each process keeps a `Note` and `Counters` in the plan's folder.
"""

import json
import mmap
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from ctypes import Structure, c_int64, sizeof
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from gradlens_otel.paths import replacing

PLAN, RESUME_FROM = "_GRADLENS_PLAN", "GRADLENS_RESUME_FROM"  # variables
USES_TORCH, NESTED = "torch", "nested"  # empty files: a process has imported it, or has a parent of its own
STACK_SIGNAL = signal.SIGURG  # a process that does not listen ignores it


@dataclass(frozen=True)
class Plan:
    folder: str  # of this attempt, on the parent's host
    began: float  # when the parent did, in seconds since 1970
    restarts: int = 0  # so far
    restart_on: list[str] = field(default_factory=list)
    must_resume: bool = False

    @classmethod
    def given(cls, environ: Mapping[str, str] = os.environ) -> Self | None:
        try:
            return cls(**json.loads(environ[PLAN]))
        except (KeyError, ValueError, TypeError):  # there is no parent, or one of another release
            return None

    def text(self) -> str:
        return json.dumps(asdict(self))


class Counters(Structure):
    """Memory that the parent can read, and so is exact even after a kill."""

    _fields_ = (
        ("first_step", c_int64),
        ("step", c_int64),  # the last that was logged
        ("saving", c_int64),  # the step whose checkpoint is being written
        ("checkpoints", c_int64),
        ("heartbeats", c_int64),
    )


def _ranks() -> list[int]:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return [int(rank), int(size)] if rank.isdecimal() and size.isdecimal() else [0, 1]


@dataclass
class Note:
    """Of one monitor; or of a process that is `starting` to train; or of one that has `exited` by an exception."""

    kind: Literal["monitor", "starting", "exited"]
    pid: int
    started: float
    state: str = "running"
    error: list[str] | None = None  # the type and the message
    trouble: list[Any] | None = None  # for which the parent should end the job: its name, step and message
    patience: float | None = None  # seconds without a heartbeat, after which the process counts as frozen
    closed: bool = False  # the monitor has been, so `state` is its last word
    at_exit: bool = False  # by the end of the program, so that is only a guess
    unseen_exit: bool = False  # and it could not make one
    told: bool = False  # it has sent its end to the webhook and to Prometheus by itself
    launched: bool = field(default_factory=lambda: "TORCHELASTIC_RUN_ID" in os.environ)  # by torchrun
    ranks: list[int] = field(default_factory=_ranks)  # its rank, and how many there are
    statuses: dict[str, int] = field(default_factory=dict)  # of its own children, by their pid
    identity: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # those of its outputs
    info: list[str] = field(default_factory=list)  # the version of torch, and the kind of training
    scrape_gap: float = 0.0  # seconds within which its scrapers come again
    has_page: bool = False  # somebody has its page open
    file: str | None = None  # of its store
    attempt: int | None = None  # in that file

    def path(self, folder: str, suffix: str) -> Path:
        return Path(folder, f"{self.pid}-{self.started:.6f}{suffix}")

    def write(self, folder: str) -> None:
        with replacing(self.path(folder, ".json")) as partial:
            partial.write_text(json.dumps(asdict(self)))

    def share_counters(self, folder: str) -> Counters:
        with self.path(folder, ".counters").open("w+b", buffering=0) as file:
            file.write(bytes(sizeof(Counters)))
            return Counters.from_buffer(mmap.mmap(file.fileno(), 0))

    def counters(self, folder: str) -> Counters:
        try:
            return Counters.from_buffer_copy(self.path(folder, ".counters").read_bytes())
        except (OSError, ValueError):
            return Counters()


def notes_in(folder: str) -> list[Note]:
    """Oldest first."""
    notes = []
    for file in Path(folder).glob("*.json"):
        with suppress(OSError, ValueError, TypeError):
            notes.append(Note(**json.loads(file.read_text())))
    return sorted(notes, key=lambda note: note.started)
