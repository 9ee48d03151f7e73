"""A script that knows nothing of the monitor, with faults to plant, and `gradlens-otel run` around it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gradlens_otel as gl

RUN = [sys.executable, "-m", "gradlens_otel", "run"]
RESUME = ("--resume-with", "--resume {checkpoint}")

# FAULTS is a list such as "kill@25 nan@40". Each strikes once, or with a "!" each time. RANK_AT_FAULT picks the rank.
SCRIPT = """
import ctypes, os, pathlib, signal, subprocess, sys, time, torch
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
given = sys.argv[2] if sys.argv[1:] else None
with open(f"starts-{rank}", "a") as starts:
    print(given and os.path.basename(given), file=starts)
ways = {"words": given, "variable": os.environ.get("GRADLENS_RESUME_FROM"), "never": None}
resume = ways[os.environ.get("RESUMES", "words")]

def strikes(fault, step):
    faults, mark = os.environ["FAULTS"].split(), pathlib.Path(f"{fault}@{step}")
    if rank != int(os.environ.get("RANK_AT_FAULT", 0)):
        return False
    return f"{mark}!" in faults or (str(mark) in faults and not mark.exists() and not mark.touch())

def wait_for_ever():
    while not os.path.exists("go-on"):
        time.sleep(0.05)

if ranks > 1:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 1))
optimizer, done = torch.optim.Adam(model.parameters(), 0.01), 0
if resume:
    saved = torch.load(resume)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
trained = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
for step in range(done, 61):
    if step > done:
        x = torch.randn(64, 6, generator=torch.Generator().manual_seed(step * ranks + rank))
        loss = (trained(x) - x.sum(1, keepdim=True)).square().mean()
        (loss * torch.nan if strikes("nan", step) else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and rank == 0:
            path = f"a save {step}.pt"
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, path)
            if strikes("torn", step):
                os.truncate(path, 300)
                os.kill(os.getpid(), signal.SIGKILL)
    if strikes("spawn", step):
        pathlib.Path("spawned").write_text(str(subprocess.Popen(["sleep", "300"], start_new_session=True).pid))
    if strikes("wait", step):
        pathlib.Path("waiting").write_text(str(os.getpid()))
        wait_for_ever()
    if strikes("freeze", step):
        ctypes.PyDLL(None).pause(), ctypes.PyDLL(None).pause()
    if strikes("delete", step):
        [file.unlink() for file in pathlib.Path().glob("a save*")]
    if strikes("kill", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if strikes("segfault", step):
        ctypes.string_at(0)
    if strikes("error", step):
        raise RuntimeError("the disk is on fire")
    if strikes("exit", step):
        raise SystemExit(int(os.environ.get("STATUS", 3)))
if rank == 0:
    pathlib.Path("weights").write_text(repr([one.tolist() for one in model.parameters()]))
if ranks > 1:  # or gloo may abort as the process ends
    torch.distributed.barrier()
    del trained
    torch.distributed.destroy_process_group()
"""


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)
    return found


class Night:
    def __init__(self, folder):
        self.folder, self.jobs = Path(folder), []
        (self.folder / "train.py").write_text(SCRIPT)

    def start(self, faults, *options, launcher=(sys.executable,), **variables):
        settings = {"GRADLENS_RUN": "night", "GRADLENS_SERVE": "0", "GRADLENS_DIRECTORY": "runs"}
        environ = os.environ | settings | {"FAULTS": faults, "NO_PROXY": "127.0.0.1"} | variables
        with open(self.folder / "stderr", "w") as stderr:
            command = [*RUN, *options, "--", *launcher, "train.py"]
            self.jobs.append(subprocess.Popen(command, cwd=self.folder, env=environ, stderr=stderr))
        return self.jobs[-1]

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).wait(200)

    def change(self, old, new):
        script = self.read("train.py")
        assert old in script
        (self.folder / "train.py").write_text(script.replace(old, new))

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def starts(self, rank=0):
        """The step that each start was told to resume from."""
        lines = self.read(f"starts-{rank}").splitlines()
        return [None if line == "None" else int(line.removeprefix("a save ")[:-3]) for line in lines]

    def stored(self):
        return gl.open_run(self.folder / "runs/night")

    def ends_as_if_undisturbed(self, launcher=(sys.executable,)):
        (clean := self.folder / "clean").mkdir()
        subprocess.run([*launcher, "../train.py"], cwd=clean, env=os.environ | {"FAULTS": ""}, check=True)
        return self.read("weights") == self.read("clean/weights")

    def close(self):
        for job in self.jobs:
            job.kill()
            job.wait()
