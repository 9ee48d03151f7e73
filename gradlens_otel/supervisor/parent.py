"""Starts the command, again if need be, and ends as it did."""

import os
import resource
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from gradlens_otel.distributed.allocation import earlier_name, job_name
from gradlens_otel.history.store.place import folder_name
from gradlens_otel.notes import NESTED, USES_TORCH, Plan
from gradlens_otel.paths import absolute
from gradlens_otel.supervisor.forked import Forked, say
from gradlens_otel.supervisor.job import Job
from gradlens_otel.supervisor.options import Options
from gradlens_otel.supervisor.records import Decision, Exit, Start
from gradlens_otel.supervisor.signals import Signals

_WAIT_FOR_STORE = 60.0  # seconds
_WAIT_FOR_OUTPUTS = 15.0  # and for the last scrape


class Refusal(Exception):
    """The command was not started."""


def supervise(options: Options) -> NoReturn:
    """Raises `Refusal`, or `OSError` if the command cannot be started."""
    signals = Signals()
    start = _first_start(options, signals)
    root = _own_folder(needed=bool(options.restarts))
    forks: list[Forked[Decision]] = []
    try:
        status = _run(options, start, root, signals, forks)
        for fork in forks:
            fork.finish(_WAIT_FOR_OUTPUTS + _longest_linger(options))
    finally:
        signals.close()
        shutil.rmtree(root, ignore_errors=True)
    _exit_with(status)


def _run(options: Options, start: Start, root: str, signals: Signals, forks: list[Forked[Decision]]) -> int:
    """Gives the status to exit with."""
    began, since = time.time(), 0.0
    while True:
        signals.wait(0)
        if stops := [number for number in signals.stops if signals.received.get(number, 0) > since]:
            return -stops[0]  # it came while there was no job to take it
        with suppress(OSError):
            os.mkdir(folder := os.path.join(root, str(start.restarts)))
        plan = Plan(folder, began, start.restarts, options.restart_on, start.must_resume)
        job = Job(options, start, plan, signals)
        if not start.restarts:
            with suppress(OSError):
                signals.start_witness(root)
        signals.tell_witness(job.pid)
        ended, since, decision = job.wait(root), time.monotonic(), Decision()
        try:
            decision = _decide(options, start, plan, ended, signals, forks)
        except Exception as error:
            say(f"the run's end could not be handled: {type(error).__name__}: {error}")
        if decision.start is None:
            return 1 if ended.trouble or (decision.gave_up and not ended.status) else ended.status
        start = decision.start


def _first_start(options: Options, signals: Signals) -> Start:
    name, directory = options.settings.run, options.settings.directory
    with suppress(OSError):
        if name is None and (name := job_name(os.environ)) and "SLURM_JOB_ID" in os.environ:
            name = earlier_name(name, options.command, directory)
        if name and options.settings.store and (folder := absolute(directory) / folder_name(name)).is_dir():
            fork = Forked(partial(_look_into_store, folder, name, bool(options.resume_with)), signals)
            found = fork.answer(_WAIT_FOR_STORE if options.resume_with else 2.0)
            fork.finish(0.1)
            if isinstance(found, Start):
                return found
            if options.resume_with:
                raise Refusal(found or f"{folder} cannot be read, so it is not known where to resume.")
    if options.resume_with and not (options.restarts or options.settings.run or job_name(os.environ)):
        raise Refusal("--resume-with needs --restarts, or the name of the run to resume in GRADLENS_RUN.")
    return Start()


def _look_into_store(folder: Path, name: str, resumes: bool) -> Iterator[Start | str]:
    if _ended_calmly(folder / "rank-0.sqlite"):
        yield Start()
        return
    from gradlens_otel.supervisor.resume import first_start

    yield first_start(folder, name, resumes)


def _ended_calmly(file: Path) -> bool:
    """The usual case, which needs no reader: importing that takes longer than all the rest of a start."""
    import sqlite3

    from gradlens_otel.history.store.schema import connect

    last = "SELECT json_extract(record, '$.state'), id FROM attempts ORDER BY id DESC LIMIT 1"
    with suppress(sqlite3.Error, TypeError), closing(connect(file, "ro", timeout=1.0)) as db:
        state, number = db.execute(last).fetchone()
        critical = "SELECT 1 FROM incidents WHERE attempt = ? AND instr(record, '\"critical\"')"
        return state == "finished" and not db.execute(critical, (number,)).fetchone()
    return False


def _own_folder(needed: bool) -> str:
    if (outer := Plan.given()) is not None:
        with suppress(OSError):
            Path(outer.folder, NESTED).touch()
    try:
        return tempfile.mkdtemp(prefix="gradlens-run-")
    except OSError as error:
        if needed:
            raise Refusal(f"--restarts needs a temporary folder. Set TMPDIR. {error}") from None
        say("there is no temporary folder, so a kill will not be reported. Set TMPDIR.")
        return f"{os.devnull}/gradlens-run-{os.getpid()}-{time.time_ns()}"


def _decide(
    options: Options, start: Start, plan: Plan, ended: Exit, signals: Signals, forks: list[Forked[Decision]]
) -> Decision:
    monitors = [note for note in ended.notes if note.kind == "monitor"]
    settled = all(one.told and not one.unseen_exit and one.state != "failed" for one in monitors)
    has_run = any(note.identity for note in ended.notes)
    if (settled and not ended.status) or (ended.stopped and not has_run):
        return Decision()
    idle = not (ended.notes or ended.status < 0 or Path(plan.folder, USES_TORCH).exists())
    if not options.restarts and (idle or (not has_run and Path(plan.folder, NESTED).exists())):
        return Decision()
    if ended.crashed and "crash" in options.restart_on:
        from gradlens_otel.supervisor.tree import end_tree

        end_tree(os.path.dirname(plan.folder), None)

    def conclude() -> Iterator[Decision]:
        from gradlens_otel.supervisor.aftermath import conclude

        return conclude(options, start, plan, ended)

    forks.append(fork := Forked(conclude, signals))
    if len(forks) > 3:
        forks.pop(0).finish(0.01)
    return fork.answer(_WAIT_FOR_STORE) or Decision()


def _longest_linger(options: Options) -> float:
    return 75.0 if options.settings.linger is None else min(options.settings.linger, 1e6)


def _exit_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the job's core file must not be overwritten
        with suppress(OSError):  # SIGKILL takes no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status if status >= 0 else 128 - status)  # a container's first process is immune to signals
