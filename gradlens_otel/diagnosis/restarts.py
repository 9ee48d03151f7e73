"""The restarts that `gradlens-otel run` made, for people."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from gradlens_otel.failures import is_cut_off
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.records import Failure

_CAUSES = {"stall": "had stalled", "blowup": "had blown up"}
_OURS = re.compile(r'File ".*/gradlens_otel(?:_exporters)?/(?!demo/)')


@dataclass(frozen=True)
class Restart:
    """An attempt that was followed by another start of the command, or that hung and was the last."""

    attempt: int
    cause: str | None  # crash, stall or blowup; None if the command was not started again
    failure: Failure | None
    last_step: int | None
    checkpoint_step: int | None
    checkpoint: str | None
    lost_steps: int
    stacks: dict[int, str]  # by rank, of a hang
    next_step: int | None = None  # the first of the attempt after it

    def __str__(self) -> str:
        how = _CAUSES.get(self.cause or "stall") or f"failed with {self.failure or 'another rank'}"
        when = "before its first step" if self.last_step is None else f"after step {self.last_step:,}"
        lines = [f"Attempt {self.attempt} {how.rstrip('.')}, {when}."]
        if self.cause is not None:
            lines[0] += f" Restart: {restart_message(self.checkpoint_step, self.checkpoint, self.lost_steps)}"
        if self.cause is not None and self.next_step not in (None, (self.checkpoint_step or 0) + 1):
            lines[0] += f" But the script went on at step {self.next_step:,}."
        for rank, stack in self.stacks.items():
            lines += [f"  Rank {rank} was at (innermost first):", *_users_threads(stack)]
        return "\n".join(lines)


def restart_message(step: int | None, path: str | None, lost: int) -> str:
    where = "with no checkpoint" if step is None else f"from step {step:,} ({path})"
    return f"it starts again {where}, which loses {lost:,} step{'s' * (lost != 1)}."


def restarts_of(reader: Reader, peers: Sequence[Reader]) -> list[Restart]:
    """Those of the attempts that the reader follows, and of the ones between that made no step."""
    before = reader.attempts[: reader.chain[0].number - 1]
    led_to_it = len(list(takewhile(lambda one: one.restart_cause, reversed(before))))
    attempts = reader.attempts[len(before) - led_to_it : reader.attempt.number]
    restarts = []
    for one in (one for one in attempts if one.restart_cause or one.stack):
        ranks = [one, *filter(None, (_same_attempt(peer, one.started, one.updated) for peer in peers))]
        failures = [Failure(rank.error_type, rank.error_message or "") for rank in ranks if rank.error_type]
        stacks = {rank.rank: rank.stack for rank in ranks if rank.stack}
        resumed = (one.restart_step, one.restart_checkpoint, one.lost_steps or 0)
        failure = min(failures, key=is_cut_off, default=None)
        following = next((later.first_step for later in reader.attempts[one.number :]), None)
        restarts.append(
            Restart(one.number, one.restart_cause, failure, one.last_step, *resumed, stacks, following)
        )
    return restarts


def _same_attempt(peer: Reader, started: float, ended: float) -> Attempt | None:
    return next((one for one in peer.attempts if one.started <= ended and started <= one.updated), None)


def _users_threads(stack: str) -> list[str]:
    """Without the monitor's own threads and frames."""
    lines: list[str] = []
    for thread in reversed(stack.strip().split("\n\n")):  # the main thread first
        frames = [line for line in thread.splitlines() if line.lstrip().startswith("File ")]
        outermost = [line for line in frames if "/threading.py" not in line][-1:]
        if not lines or (outermost and not _OURS.search(outermost[0]) and "/uvicorn/" not in outermost[0]):
            lines += ["    Another thread:"] * bool(lines) + [
                f"  {one}" for one in frames if not _OURS.search(one)
            ]
    return lines
