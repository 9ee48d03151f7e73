"""Plants the fault that FAULT names, as in "kill 45 0" for a step and a rank, once. Notes what happens when."""

import io
import json
import os
import signal
import time
from pathlib import Path

STEPS, SAVE_EVERY = 200, 20
STEP_SECONDS = 0.02  # stands for the work of a real model
JOURNAL = Path("journal.jsonl")
RANK = int(os.environ.get("RANK", 0))


def now():
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # the clock of the start times in /proc


def note(event, **facts):
    with JOURNAL.open("a") as journal:
        journal.write(json.dumps({"event": event, "time": now(), "rank": RANK, **facts}) + "\n")


def note_start():
    """Call it before any heavy import."""
    ticks = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[19]
    note("start", parent_started=int(ticks) / os.sysconf("SC_CLK_TCK"))


def strike(step, loss):
    """Call it in each step, before the backward pass, and go on with the loss that it returns."""
    note("step", step=step)
    time.sleep(STEP_SECONDS)
    fault, *place = os.environ.get("FAULT", "none").split()
    if place != [str(step), str(RANK)] or '"fault"' in JOURNAL.read_text():
        return loss
    if fault == "torn":
        _tear_the_next_save()
        return loss
    note("fault")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(3600)
    if fault == "error":
        raise RuntimeError("the node broke")
    return loss * float("nan")


class _DyingFile(io.FileIO):
    """Its process is killed when it holds `limit` bytes."""

    def __init__(self, path, limit):
        super().__init__(path, "w")
        self.limit = limit

    def write(self, content):
        written = super().write(bytes(content)[: self.limit - self.tell()])
        if self.tell() == self.limit:
            note("fault")
            os.kill(os.getpid(), signal.SIGKILL)
        return written


def _tear_the_next_save():
    import torch
    from fsspec.implementations.local import LocalFileOpener

    def save(saved, target, **options):
        if isinstance(target, str | os.PathLike) and Path(target).suffix == ".pt":
            whole_save(saved, whole := io.BytesIO(), **options)
            target = _DyingFile(os.fspath(target), whole.tell() // 2)
        whole_save(saved, target, **options)

    whole_save, torch.save = torch.save, save
    # Lightning saves to memory, and has fsspec write that to a file which it then renames.
    LocalFileOpener.write = lambda self, content: _DyingFile(self.f.name, len(content) // 2).write(content)
