"""The time that the monitor and its rivals add to a training step.

python -m benchmarks.overhead [--seconds 8] [--repeats 3] [--workload NAME]... [--contender NAME]...
    [--beside CHECKOUT]...

Each contender trains in a process of its own, since some use global hooks. They take short turns in random
order, and each turn is charged the CPU time of the whole process, so background threads count.
Two processes that do the same work can differ for good, so all of that is repeated with new ones.
"""

import argparse
import gc
import multiprocessing
import os
import random
import sys
import tempfile
import time
from unittest import mock

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.contenders import CONTENDERS, USUAL_CONTENDERS
from benchmarks.workloads import USUAL, WORKLOADS

TURN_SECONDS = 0.25  # the worker's own pace, since each turn ends with its work
# Left alone, glibc adapts these in each process, so that some would take more page faults than others.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
WARM_UP_STEPS = 450  # the monitor samples a run's first 400 steps more often than the rest


def contender_of(name):
    """`ours@FOLDER` is the monitor of another checkout."""
    return CONTENDERS[name.partition("@")[0]]


def train(pipe, workload, name, directory, warm_up):
    os.chdir(directory)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a memorised batch ends in denormals, whose cost would swamp all else
    torch.manual_seed(0)
    model, inputs, targets = WORKLOADS[workload]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    contender = contender_of(name)(model, optimizer)

    def step(inputs, targets):
        loss = F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        contender.after_backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        contender.log(loss)

    for _ in range(warm_up):  # on one sample, to save time
        step(inputs[:1], targets[:1])
    contender.warmed_up()
    gc.collect()  # or the imports' objects would be charged to whoever first sets off a full collection
    while True:
        with contender.idle():
            steps = pipe.recv()
        if not steps:
            break
        began, reported = time.process_time(), contender.reported_seconds()
        for _ in range(steps):
            step(inputs, targets)
        contender.end_turn()
        pipe.send((time.process_time() - began, contender.reported_seconds() - reported))
    contender.close()


def measure(workload, names, seconds, warm_up):
    """For each contender, the seconds per step of each turn, and those that it reported itself."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []

    def turn(name, steps):
        pipes[name].send(steps)
        return np.array(pipes[name].recv()) / steps

    with tempfile.TemporaryDirectory() as directory:
        for name in names:
            pipes[name], theirs = context.Pipe()
            folder = tempfile.mkdtemp(dir=directory)
            arguments = (theirs, workload, name, folder, warm_up if name.startswith("ours") else 0)
            processes.append(context.Process(target=train, args=arguments, daemon=True))
            other = []
            if checkout := name.partition("@")[2]:  # its packages, and not its benchmarks
                other = [tempfile.mkdtemp(dir=directory), f"{checkout}/exporters"]
                os.symlink(f"{checkout}/gradlens_otel", f"{other[0]}/gradlens_otel")
            with mock.patch.object(sys, "path", other + sys.path):  # which a spawned process takes over
                processes[-1].start()
            theirs.close()
        for name in names:
            turn(name, 5)
        step_seconds = turn("bare", 5)[0]
        steps = max(1, round(TURN_SECONDS / step_seconds))
        turns = {name: [] for name in names}
        for _ in range(max(10, round(seconds / max(TURN_SECONDS, step_seconds)))):
            for name in random.sample(names, len(names)):
                turns[name].append(turn(name, steps))
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send(0)
            process.join()
    return {name: np.array(values) for name, values in turns.items()}


def added(times, base):
    """Per cent added, from totals so that rare costly steps count, with a 95% bootstrap interval.

    The arrays have a column for each round, and may have a row for each repeat.
    """
    times, base, rng = np.atleast_2d(times), np.atleast_2d(base), np.random.default_rng(0)
    repeats, rounds = base.shape
    drawn = rng.integers(repeats, size=(2000, repeats, 1)), rng.integers(rounds, size=(2000, repeats, rounds))
    low, high = np.percentile(100 * (times[drawn].sum((1, 2)) / base[drawn].sum((1, 2)) - 1), (2.5, 97.5))
    return f"{100 * (times.sum() / base.sum() - 1):.1f}% ({low:.1f} to {high:.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=8, help="of training, for each process")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=WARM_UP_STEPS)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--contender", action="append", choices=CONTENDERS)
    parser.add_argument(
        "--beside", action="append", default=[], type=os.path.abspath, help="another checkout"
    )
    options = parser.parse_args()
    os.environ |= STEADY_MALLOC
    chosen = options.contender or USUAL_CONTENDERS
    everyone = list(dict.fromkeys(["bare", *(CONTENDERS[name].against for name in chosen), *chosen]))
    everyone += [f"ours@{checkout}" for checkout in options.beside]
    for workload in options.workload or USUAL:
        hooks = ("gradlens", "wandb", "trainscope") if "compiled" in workload else ()  # which break the graph
        names = [name for name in everyone if name not in hooks]
        repeats = [measure(workload, names, options.seconds, options.warm_up) for _ in range(options.repeats)]
        rounds = min(len(repeat["bare"]) for repeat in repeats)
        results = {name: np.array([repeat[name][:rounds] for repeat in repeats]) for name in names}
        bare = 1000 * results["bare"][..., 0].mean()
        print(f"{workload}: {bare:.1f} ms a step, {options.repeats} times {rounds} rounds")
        for name in names[1:]:
            against = contender_of(name).against
            base, times, reported = results[against][..., 0], results[name][..., 0], results[name][..., 1]
            own = f"; reports {100 * reported.sum() / base.sum():.1f}%" if reported.any() else ""
            print(f"  {name:15} adds {added(times, base)} to {against}{own}", flush=True)


if __name__ == "__main__":
    main()
