"""Finds and ends the processes of one job. As a program, it does so for a parent that was killed."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from gradlens_otel.notes import PLAN, STACK_SIGNAL

_LONGEST_WAIT = 30.0  # seconds; a process that holds much memory, or a device, dies slowly
_STACK_SECONDS, _LONGEST_STACK = 1.0, 20_000


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end_tree(folder: str, job: int | None) -> None:
    """A process that has left the tree, as torchrun's ranks do when it dies, is known by its environment."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while (members := _members(Path(folder).name, job)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        while any(is_alive(process.pid) for process in members) and time.monotonic() < deadline:
            time.sleep(0.01)


def stacks_of(folder: str, pids: Iterable[int]) -> dict[int, str]:
    files = {pid: file for pid in pids if (file := Path(folder, f"{pid}.stack")).exists() and is_alive(pid)}
    for pid, file in files.items():
        with suppress(OSError):
            os.truncate(file, 0)
            os.kill(pid, STACK_SIGNAL)
            os.kill(pid, signal.SIGCONT)
    stacks, deadline = dict.fromkeys(files, ""), time.monotonic() + _STACK_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.05)
        before, stacks = stacks, {pid: file.read_text(errors="replace") for pid, file in files.items()}
        if stacks == before and all(stacks.values()):
            break
    return {pid: text[-_LONGEST_STACK:] for pid, text in stacks.items() if text}  # the main thread comes last


def _members(mark: str, job: int | None) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid == job or mark in process.environ().get(PLAN, ""):
                found |= {process, *process.children(recursive=True)}
    return {process for process in found if is_alive(process.pid)}


if __name__ == "__main__":
    end_tree(sys.argv[1], int(sys.argv[2]) or None)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
