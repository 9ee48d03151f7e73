"""Writes into a run's store what only the parent knows. The process that wrote the file is gone."""

import time
from dataclasses import replace
from typing import Any

from gradlens_otel._version import __version__
from gradlens_otel.failures import UNSEEN_EXIT
from gradlens_otel.guard import Health
from gradlens_otel.history.store.amending import amend, attempt_since
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.history.store.place import folder_name
from gradlens_otel.history.store.rank_file import RankFile
from gradlens_otel.paths import absolute
from gradlens_otel.records import Checkpoint
from gradlens_otel.supervisor.endings import Ending
from gradlens_otel.supervisor.records import Exit


def store_ending(ending: Ending, ended: Exit) -> None:
    """Sets the ending's `file` and `attempt`."""
    note, who, directory = ending.note, ending.identity, ending.settings.directory
    file = absolute(note.file or f"{directory}/{folder_name(who.run)}/rank-{who.rank}.sqlite")
    ending.file, ending.attempt = file, note.attempt or attempt_since(file, note.started)
    if ending.attempt is None:
        attempt = Attempt.of(who, __version__, note.started)
        rank_file = RankFile(
            directory, ending.settings.store_megabytes * 1e6, attempt, [], Health().guard("store")
        )
        if (writer := rank_file.open()) is not None:
            ending.file, ending.attempt = writer.path, writer.number
        rank_file.close()
    if ending.state not in ("lost", "running") and ending.attempt is not None:
        saving = note.counters(ended.folder).saving
        cut_short = [Checkpoint(saving, "", False, time.time(), "incomplete")] if saving and who.rank else []
        amend(ending.file, ending.attempt, lambda old: _ended(old, ending, ended), cut_short)


def store_fields(ending: Ending, **fields: Any) -> None:
    if ending.file is not None and ending.attempt is not None:
        amend(ending.file, ending.attempt, lambda old: replace(old, **fields))


def _ended(old: Attempt, ending: Ending, ended: Exit) -> Attempt:
    failure, doubt = ending.failure, None if ending.known and old.doubt == UNSEEN_EXIT else old.doubt
    if ending.state == "finished" and ending.step > (old.last_step or 0):
        doubt = f"It left without closing the monitor, so steps up to {ending.step:,} were not stored."
    return replace(
        old,
        state=ending.state,
        error_type=None if failure is None else failure.type,
        error_message=None if failure is None else failure.message,
        doubt=doubt,
        # An attempt that has stored no step has not said what it resumes, and must not seem to.
        last_step=old.last_step and max(old.last_step, ending.step),
        updated=old.updated if ending.note.closed else time.time(),
        stack=ended.stacks.get(ending.note.pid),
    )
