"""Runs one case under one launcher, and reads what came of it from the script's own journal and weights."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchmarks.survival.cases import SCRIPTS, Case
from benchmarks.survival.scripts.faults import JOURNAL, now

LAUNCHERS = ("gradlens", "torchrun")
RESTARTS = 3
STALL_SECONDS = 5
HANG_LIMIT = 30  # seconds from a hang to the next start, after which the run counts as lost
RUN_LIMIT = 240
_PROGRAMS = Path(sys.executable).parent


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: int | None  # None if it met a limit
    seconds: float
    weights: dict | None
    journal: list

    @property
    def finished(self):
        finite = self.weights is not None and all(one.isfinite().all() for one in self.weights.values())
        return self.status == 0 and finite

    def equals(self, other):
        def bits(weights):
            return {name: one.view(torch.uint8).tolist() for name, one in weights.items()}

        return self.finished and bits(self.weights) == bits(other.weights)

    @property
    def struck(self):
        return _first(self.journal, "fault") is not None

    @property
    def starts(self):
        return sum(one["event"] == "start" and one["rank"] == 0 for one in self.journal)

    @property
    def seconds_to_start(self):
        """From the fault to the script's first line, or to the start of its torchrun if that is new too."""
        if (start := _restart(self.journal)) is None:
            return None
        struck = _first(self.journal, "fault")["time"]
        return (start["parent_started"] if start["parent_started"] > struck else start["time"]) - struck

    @property
    def seconds_to_step(self):
        start = _restart(self.journal)
        step = start and _first(self.journal, "step", after=start["time"])
        return step and step["time"] - _first(self.journal, "fault")["time"]


def run(case, launcher, folder):
    """With no launcher, nothing watches the script or starts it again."""
    (folder / "tmp").mkdir(parents=True)
    environ = {name: value for name, value in os.environ.items() if not name.startswith("GRADLENS_")} | {
        "FAULT": f"{case.fault} {case.step} {case.rank}",
        "GRADLENS_RUN": "survival",
        "GRADLENS_SERVE": "0",
        "GRADLENS_STALL_AFTER": str(STALL_SECONDS),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TMPDIR": str(folder / "tmp"),  # for what a killed process leaves behind
    }
    if launcher == "torchrun":
        # In torchrun's own store, new ranks may read the dead ones' addresses, which costs it restarts.
        environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with (folder / "output.log").open("w") as log:
        began = now()
        process = subprocess.Popen(
            _command(case, launcher),
            cwd=folder,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        while process.poll() is None and now() < began + RUN_LIMIT and not _left_hanging(case, folder):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        status, seconds = process.poll(), now() - began
    finally:
        _end(process)
    final = folder / "final.pt"
    weights = torch.load(final, weights_only=True) if status == 0 and final.exists() else None
    return Outcome(case, status, seconds, weights, _journal(folder))


def _command(case, launcher):
    script, ranks = Path(__file__).with_name("scripts") / SCRIPTS[case.script], 1 + (case.script == "ranks")
    torchrun = [_PROGRAMS / "torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    if launcher == "torchrun":
        return [*torchrun, f"--max-restarts={RESTARTS}", script, "--resume", "latest"]
    bare = [*torchrun, script] if ranks > 1 else [sys.executable, script]
    options = ["--restarts", str(RESTARTS), "--resume-with", "--resume {checkpoint}"]
    return [_PROGRAMS / "gradlens-otel", "run", *options, "--", *bare] if launcher else bare


def _journal(folder):
    text = (folder / JOURNAL).read_text() if (folder / JOURNAL).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]  # a last line may be under way


def _first(journal, event, after=0):
    return next((one for one in journal if one["event"] == event and one["time"] > after), None)


def _restart(journal):
    fault = _first(journal, "fault")
    return fault and _first(journal, "start", after=fault["time"])


def _left_hanging(case, folder):
    journal = _journal(folder) if case.fault == "hang" else []
    fault = _first(journal, "fault")
    return fault and not _restart(journal) and now() > fault["time"] + HANG_LIMIT


def _end(process):
    """torchrun gives each rank a session of its own, so a signal to the group would miss them."""
    if process.poll() is None:
        launcher = psutil.Process(process.pid)
        for one in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
        process.wait()
