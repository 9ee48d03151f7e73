"""One start of the command, from the fork to its end."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradlens_otel.notes import PLAN, RESUME_FROM, Note, Plan, notes_in
from gradlens_otel.supervisor.forked import say
from gradlens_otel.supervisor.memory import memory_kills
from gradlens_otel.supervisor.options import Options
from gradlens_otel.supervisor.records import Exit, Start
from gradlens_otel.supervisor.signals import STOPS, Signals

_BOOT = Path(__file__).resolve().parents[1] / "integrations" / "boot"
_PERIOD = 0.2  # seconds between two looks at the notes
_LEAST_SILENCE = 10.0  # seconds; on a busy host, a thread may not run for a few
_STOPPING_SECONDS = 300.0  # after Ctrl-C or the like, within which an end counts as a stop
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)  # by which schedulers announce a stop


class Job:
    """Raises `OSError` if the command cannot be started."""

    def __init__(self, options: Options, start: Start, plan: Plan, signals: Signals) -> None:
        self._plan, self._signals = plan, signals
        self._watching = bool(plan.restart_on or plan.must_resume)
        self._memory_kills = memory_kills()
        self._silent: dict[int, tuple[int, float]] = {}  # by pid: its last heartbeat, and the seconds since
        self._looked = time.monotonic()
        environ = {name: value for name, value in os.environ.items() if name != RESUME_FROM}
        environ |= {"PYTHONPATH": os.pathsep.join(filter(None, (str(_BOOT), environ.get("PYTHONPATH"))))}
        environ |= {PLAN: plan.text()} | ({RESUME_FROM: start.checkpoint} if start.checkpoint else {})
        environ |= {"GRADLENS_RUN": start.name} if start.name and start.restarts else {}
        command = options.command_from(start.checkpoint)
        prepare = signals.ignore_again if signals.ignored else None
        self._process = subprocess.Popen(command, env=environ, close_fds=False, preexec_fn=prepare)
        self.pid = self._process.pid

    def wait(self, root: str) -> Exit:
        """`root` marks the job's processes. Whatever fails in here, the job goes on."""
        trouble, stacks = None, {}
        while (status := self._reap()) is None:
            for number in self._signals.wait(_PERIOD if self._watching else None):
                with suppress(OSError):
                    os.kill(self.pid, number)
            try:
                if self._watching and not self._is_stopping() and (found := self._trouble()):
                    trouble, stacks = found, self._end(root, found)
            except Exception as error:
                self._watching = False
                say(f"stalls and blow-ups will bring no restart: {type(error).__name__}: {error}")
        self._process.returncode = status
        self._signals.tell_witness(0)
        self._signals.wait(0)
        ended = Exit(self._plan.folder, self.pid, status, notes_in(self._plan.folder), trouble=trouble)
        ended.stacks, ended.out_of_memory = stacks, memory_kills() > self._memory_kills
        if status or not all(note.closed for note in ended.monitors):
            from gradlens_otel.supervisor.tree import is_alive

            ended.alive = {note.pid for note in ended.notes if is_alive(note.pid)}
        ended.stopped = trouble is None and self._was_stopped(ended)
        return ended

    def _reap(self) -> int | None:
        """A container's first process also gets the orphans."""
        pid, status = os.waitpid(-1 if os.getpid() == 1 else self.pid, os.WNOHANG | os.WUNTRACED)
        if pid != self.pid:
            return self._reap() if pid else None
        if not os.WIFSTOPPED(status):
            return os.waitstatus_to_exitcode(status)
        if os.WSTOPSIG(status) == signal.SIGTSTP:
            self._signals.stop_like_the_job()
        return None

    def _trouble(self) -> list[Any] | None:
        # Only time in which the parent ran counts, since a job may be suspended as a whole.
        now, folder = time.monotonic(), self._plan.folder
        passed, self._looked = min(now - self._looked, 2 * _PERIOD), now
        running = [note for note in notes_in(folder) if note.state == "running" and note.kind != "exited"]
        trouble = next(filter(None, (note.trouble for note in running)), None)
        if trouble and trouble[0] == "blowup" and any(note.counters(folder).saving for note in running):
            return None  # the user's file would be left half written
        frozen = [note for note in running if self._is_frozen(note, passed)]
        if frozen and not trouble and "stall" in self._plan.restart_on:
            return ["stall", frozen[0].counters(folder).step, "Its process was frozen."]
        return trouble

    def _is_frozen(self, note: Note, passed: float) -> bool:
        """Not even its monitor runs: native code has kept the interpreter lock, or it was stopped."""
        from gradlens_otel.supervisor.tree import is_alive

        heartbeats = note.counters(self._plan.folder).heartbeats
        before, silent = self._silent.get(note.pid, (0, 0.0))
        silent = silent + passed if heartbeats == before else 0.0
        self._silent[note.pid] = (heartbeats, silent)
        overdue = note.patience is not None and silent > max(note.patience, _LEAST_SILENCE)
        return overdue and heartbeats > 0 and is_alive(note.pid)

    def _end(self, root: str, trouble: list[Any]) -> dict[int, str]:
        """By SIGKILL: on SIGTERM, many scripts would save the weights that have blown up."""
        from gradlens_otel.supervisor.tree import end_tree, stacks_of

        self._watching, stacks = False, {}
        if trouble[0] == "stall":
            with suppress(OSError):
                stacks = stacks_of(self._plan.folder, {note.pid for note in notes_in(self._plan.folder)})
        end_tree(root, self.pid)
        return stacks

    def _is_stopping(self, others: tuple[int, ...] = ()) -> bool:
        signals = (*self._signals.stops, *others)
        received, since = self._signals.received, time.monotonic() - _STOPPING_SECONDS
        return signal.SIGTERM in received or any(received.get(one, since) > since for one in signals)

    def _was_stopped(self, ended: Exit) -> bool:
        def by(signals: tuple[int, ...], status: int) -> bool:
            return -status in signals or status - 128 in signals

        if self._is_stopping() or by(STOPS, ended.status):
            return True
        raised = any(note.kind == "exited" and note.state == "failed" for note in ended.notes)
        if self._is_stopping((*_WARNINGS, *STOPS)) and (
            by(_WARNINGS, ended.status) or (ended.status > 0 and not raised)
        ):
            return True
        # The signal may have gone to a rank alone. But a launcher also stops the others when one has failed.
        stopped = {note.pid for note in ended.monitors if note.state == "stopped"}
        failed = [note for note in ended.monitors if note.state in ("failed", "running")]
        others = [one for pid, one in ended.statuses.items() if pid not in {*stopped, self.pid}]
        return bool(stopped) and not failed and all(by(STOPS, status) for status in others)
