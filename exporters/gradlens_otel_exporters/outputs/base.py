"""What an output is, and what it is given."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from gradlens_otel.config import Settings
from gradlens_otel.guard import Guard, Health
from gradlens_otel.records import Identity, Snapshot, Update


class Output(Protocol):
    """Is made from a `Context`. Whatever can block goes on a thread of its own. Times are monotonic."""

    def publish(self, update: Update) -> None:
        """Never blocks. One thread calls it at a time."""

    def end(self) -> None:
        """The snapshot is now the final one. Never blocks, and comes before any output lingers."""
        return

    def linger(self, ended: float) -> None:
        """Hold the process until a reader that comes by itself has seen the final state."""
        return

    def close(self, deadline: float) -> None:
        """Deliver what is left, let go of everything, and return by `deadline`."""


class Context(NamedTuple):
    settings: Settings
    identity: Identity
    snapshot: Callable[[], Snapshot]  # may wait for the worker, so it is not for `publish`
    place: Callable[[], tuple[Path, int] | None]  # the store's file, and the attempt in it
    health: Health
    guard: Guard  # the output's own
    outputs: Mapping[str, Output]  # those that have started, by name
    connect: Callable[[], Any] = lambda: None  # to the key-value store that the ranks share, if there is one
    awaited: float = 0.0  # seconds within which a scraper is due that knew a process which is now dead
    page_awaited: bool = False  # that process had a page open
