"""How each process of a job ended, from its note and its exit status."""

import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gradlens_otel.config import Settings
from gradlens_otel.distributed.allocation import fresh_name
from gradlens_otel.failures import ENDED_BY_RUN, is_cut_off
from gradlens_otel.notes import Note
from gradlens_otel.records import Failure, Identity
from gradlens_otel.supervisor.options import Options
from gradlens_otel.supervisor.records import Exit
from gradlens_otel.supervisor.signals import STOPS

_ENDED_FOR = {
    "stall": "since it had stalled",
    "blowup": "since it had blown up",
    "scratch": "since it began from scratch",
}


@dataclass
class Ending:
    note: Note
    identity: Identity
    settings: Settings
    first_step: int  # that it logged, or 0
    step: int  # and the last
    state: str  # `lost` if nobody knows
    failure: Failure | None
    known: bool = False  # by its exit status
    file: Path | None = None  # of its store
    attempt: int | None = None

    @property
    def is_news(self) -> bool:
        """The process has not told this itself."""
        return not self.note.told or self.state != self.note.state


def endings_of(ended: Exit, options: Options, name: str | None) -> list[Ending]:
    """The first to fail comes first. There is always one, even if no process has left a note."""
    latest = ended.monitors[-1].identity["run"] if ended.monitors else name or options.settings.run
    scripts = (Path(word).stem for word in options.command if word.endswith(".py"))
    default = latest or fresh_name(next(scripts, Path(options.command[0]).name))
    endings = [_ending(note, ended, options, default) for note in _subjects(ended)]
    if ended.crashed and not any(one.state == "failed" for one in endings):
        # No process owns up to the status, so it is that of a shell or a launcher.
        unknown = [one for one in endings if one.state == "lost" or (one.note.unseen_exit and not one.known)]
        status = 128 - ended.status if 128 < ended.status < 128 + signal.NSIG else ended.status
        for one in unknown if len(unknown) == 1 else endings[-1:] * ("crash" in options.restart_on):
            one.state, one.failure, one.known = "failed", _failure(status, ended), True
    return sorted(endings, key=lambda one: _precedence(one, default))


def _subjects(ended: Exit) -> Iterator[Note]:
    """Each run's ranks as they last were, and the ranks that did not get as far as a monitor."""
    monitors = {
        (one.identity["run"], one.identity["rank"]): one for one in ended.notes if one.kind == "monitor"
    }
    ranks = {rank for _, rank in monitors}
    others = [
        one for one in ended.notes if one.kind != "monitor" and one.state != "finished" and not one.statuses
    ]
    # Where a process has two notes, the earlier knows more of its run.
    early = {one.ranks[0]: one for one in reversed(others) if one.ranks[0] not in ranks}
    yield from (*monitors.values(), *early.values())
    if not (monitors or early):
        yield Note("starting", ended.pid, time.time())


def _ending(note: Note, ended: Exit, options: Options, name: str) -> Ending:
    settings = options.settings
    rank, world_size = note.ranks
    identity = Identity(name, socket.gethostname(), rank, 0, world_size, labels=settings.labels)
    identity = Identity(**note.identity) if note.identity else identity
    failure = Failure(*note.error) if note.error else None
    counters, settings = note.counters(ended.folder), replace(settings, trackers=None, **note.settings)
    one = Ending(note, identity, settings, counters.first_step, counters.step, note.state, failure)
    if note.kind == "monitor" and note not in ended.monitors:  # the process went on to another run
        return one
    status = ended.statuses.get(note.pid, 0 if note.launched and not ended.status else None)
    raised = next(
        (other.error for other in ended.notes if other.kind == "exited" and other.pid == note.pid), None
    )
    one.known = status is not None
    if ended.trouble is not None and note.state == "running":
        why = f"{ENDED_BY_RUN}, {_ENDED_FOR[ended.trouble[0]]}."
        one.state, one.failure = "failed", Failure("SIGKILL", why)
    elif note.pid in ended.alive:
        one.state = "stopped" if note.state == "running" and "crash" in options.restart_on else note.state
    elif status == 0 and (note.state == "running" or (note.state == "failed" and note.at_exit)):
        one.state, one.failure = "finished", None
    elif ended.stopped or -(status or 0) in STOPS:
        one.state = "stopped" if note.state == "running" else note.state
    elif (status or raised) and note.state in ("running", "finished"):
        one.state, one.failure = "failed", Failure(*raised) if raised else _failure(status or 1, ended)
    elif note.state == "running":
        one.state = "lost"
    return one


def _failure(status: int, ended: Exit) -> Failure:
    if status > 0:
        return Failure("SystemExit", str(status))
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"SIGRT{-status}"
    for_memory = ended.out_of_memory and status == -signal.SIGKILL
    return Failure(name, "The kernel killed it, being out of memory." if for_memory else "")


def _precedence(one: Ending, latest_run: str) -> tuple[object, ...]:
    cause = one.state in ("failed", "lost") and not is_cut_off(one.failure)
    killed = one.failure is None or one.failure.type == "SIGKILL"  # perhaps by a launcher, after an exception
    return one.identity.run != latest_run, not cause, one.failure is None, killed, one.identity.rank
