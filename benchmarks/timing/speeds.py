"""Runs that really compute: for `compare`, and for what timing costs."""

import multiprocessing
import subprocess
import sys
import tempfile
import time

import torch
from torch.nn import functional as F

import gradlens_otel as gl
from benchmarks.turns import hold_no_batches, median_and_interval, train
from benchmarks.workloads import WORKLOADS

SECONDS = 3.0  # of training, for each run


def _train(pipe, folder, name, slower):
    torch.set_flush_denormal(True)
    model, inputs, targets = WORKLOADS["mlp"]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    with gl.watch(model, run=name, directory=folder, serve=False) as monitor:
        while True:
            with monitor.phase("idle"):
                pipe.send(None)
                if not (seconds := pipe.recv()):
                    return
            end = (began := time.perf_counter()) + seconds
            while began < end:
                (loss := F.cross_entropy(model(inputs), targets)).backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.log(loss)
                until = began + (1 + slower) * (time.perf_counter() - began)
                while (began := time.perf_counter()) < until:
                    pass


def _three_runs(folder, turns):
    """Each has a process of its own. With one turn, they train one after the other."""
    context, runs = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["torch._dynamo", "gradlens_otel.monitor"])
    for name, slower in (("slower", 0.25), ("first", 0), ("repeat", 0)):
        ours, theirs = context.Pipe()
        runs[ours] = context.Process(target=_train, args=(theirs, folder, name, slower))
        runs[ours].start()
        ours.recv()
    for pipe in list(runs) * turns:
        pipe.send(SECONDS / turns)
        pipe.recv()
    for pipe, process in runs.items():
        pipe.send(0)
        process.join()


def regressions(count, turns):
    """How many of the runs that are 25% slower fail the check, and how many repeats."""
    failed = {"slower": 0, "repeat": 0}
    for _ in range(count):
        with tempfile.TemporaryDirectory() as folder:
            _three_runs(folder, turns)
            for name in failed:
                command = [
                    sys.executable,
                    "-m",
                    "gradlens_otel",
                    "compare",
                    "first",
                    name,
                    "--max-slowdown",
                    "10",
                ]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                assert "B's steps" in done.stdout, done.stderr
                failed[name] += done.returncode
                if done.returncode != (name == "slower"):
                    lines = [one for one in done.stdout.splitlines() if one.startswith(("median", "B's"))]
                    print(f"Misjudged, {name}:", *lines, sep="\n  ", flush=True)
    return failed


def cost(workload, turns=300):
    """Microseconds of all threads' CPU time that timing adds to a step, with a 95% interval.

    One monitor takes turns with and without its timer. Without, it does not even know how long a step took.
    Holding the batch shares the timer's hooks. It is off in all turns, and `benchmarks.causes cost` measures it.
    """
    torch.set_flush_denormal(True)
    tiny = torch.nn.Linear(8, 2), torch.randn(4, 8), torch.zeros(4, dtype=torch.long)
    model, inputs, targets = WORKLOADS[workload]() if workload in WORKLOADS else tiny
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    batches = iter(torch.utils.data.DataLoader(range(10**8), None, collate_fn=lambda _: (inputs, targets)))
    with (
        tempfile.TemporaryDirectory() as folder,
        gl.watch(model, directory=folder, serve=False, activations_every=10**9) as monitor,
    ):
        tracker = monitor._session.tracker

        def turn(steps=100):
            return train(model, optimizer, batches, monitor, steps)

        hold_no_batches(monitor)
        turn(500)
        added = []
        for _ in range(turns):
            timed = turn()
            tracker.loaders.detach(), tracker.timer.detach()
            tracker.timer.end_step = type(None)
            added.append(timed - turn())
            del tracker.timer.end_step
            tracker.timer.attach(), tracker.loaders.attach(), hold_no_batches(monitor)
    return median_and_interval(added)
