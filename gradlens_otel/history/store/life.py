"""Whether an attempt that has stored no end is still going on."""

import time
from dataclasses import replace
from pathlib import Path
from socket import gethostname

from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.history.store.claim import claim_on

# An attempt is silent after so many heartbeats, or seconds if it names no heartbeat.
_SILENT_HEARTBEATS, _SILENT_SECONDS = 3, 60
_AHEAD_SECONDS = 60  # a write that is dated further ahead is by another clock, and no sign of life
_BUSY_SECONDS = 600.0  # for which one call may keep the interpreter lock, unless the stall limit is longer


def as_it_is_now(attempt: Attempt, file: Path) -> Attempt:
    """A file's last attempt, whose record says `running`. The lock outvotes its silence, and its last write."""
    claim = claim_on(file)
    if claim == "ended":
        return replace(attempt, state="lost")
    if not is_silent(attempt):
        return attempt
    if claim == "held":
        why = "Its process is alive: it is busy in one long call, is frozen, or cannot store."
    elif claim == "unseen" and attempt.host != gethostname() and 0 < _silence(attempt) <= _patience(attempt):
        why = "Whether it is busy or was killed cannot be seen from this host."
    else:
        return replace(attempt, state="lost")
    who = f"Rank {attempt.rank}, on host {attempt.host}," if attempt.world_size > 1 else "The run"
    return replace(attempt, doubt=f"{who} has stopped writing to its store. {why}")


def is_silent(attempt: Attempt) -> bool:
    most = _SILENT_SECONDS if attempt.heartbeat is None else _SILENT_HEARTBEATS * attempt.heartbeat
    return not -_AHEAD_SECONDS <= _silence(attempt) <= most


def is_frozen(attempt: Attempt) -> bool:
    """It lives, and has been silent for so long that it would report a stall if it could."""
    return attempt.state == "running" and _silence(attempt) > _patience(attempt)


def _silence(attempt: Attempt) -> float:
    return time.time() - attempt.updated


def _patience(attempt: Attempt) -> float:
    return max(_BUSY_SECONDS, attempt.stall_limit or 0)
