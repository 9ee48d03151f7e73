"""The time that the monitor and its rivals add to a training step.

python -m benchmarks.overhead [--seconds 20] [--workload NAME]... [--contender NAME]...

Each contender trains in a process of its own, since some use global hooks. They take short turns in random
order, and each turn is charged the CPU time of the whole process, so background threads count.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.contenders import CONTENDERS, USUAL_CONTENDERS
from benchmarks.workloads import USUAL, WORKLOADS

TURN_SECONDS = 0.1
WARM_UP_STEPS = 450  # the monitor samples a run's first 400 steps more often than the rest


def train(pipe, workload, name, directory):
    os.chdir(directory)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a memorised batch ends in denormals, whose cost would swamp all else
    torch.manual_seed(0)
    model, inputs, targets = WORKLOADS[workload]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    contender = CONTENDERS[name](model)

    def step():
        loss = F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        contender.after_backward()
        optimizer.step()
        optimizer.zero_grad()
        contender.log(loss)

    while True:
        with contender.idle():
            steps = pipe.recv()
        if not steps:
            break
        began, reported = time.process_time(), contender.reported_seconds()
        for _ in range(steps):
            step()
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
            processes.append(
                context.Process(target=train, args=(theirs, workload, name, folder), daemon=True)
            )
            processes[-1].start()
            theirs.close()
            turn(name, warm_up if name.startswith("ours") else 10)
        step_seconds = turn("bare", 5)[0]
        steps = max(1, round(TURN_SECONDS / step_seconds))
        turns = {name: [] for name in names}
        for _ in range(max(10, round(seconds / (steps * step_seconds)))):
            for name in random.sample(names, len(names)):
                turns[name].append(turn(name, steps))
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send(0)
            process.join()
    return {name: np.array(values) for name, values in turns.items()}


def added(times, base):
    """Per cent added, from totals so that rare costly steps count, with a 95% bootstrap interval."""
    rounds = np.random.default_rng(0).integers(len(base), size=(2000, len(base)))
    low, high = np.percentile(100 * (times[rounds].sum(1) / base[rounds].sum(1) - 1), (2.5, 97.5))
    return f"{100 * (times.sum() / base.sum() - 1):.1f}% ({low:.1f} to {high:.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="of training, for each contender")
    parser.add_argument("--warm-up", type=int, default=WARM_UP_STEPS)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--contender", action="append", choices=CONTENDERS)
    options = parser.parse_args()
    chosen = options.contender or USUAL_CONTENDERS
    names = list(dict.fromkeys(["bare", *(CONTENDERS[name].against for name in chosen), *chosen]))
    for workload in options.workload or USUAL:
        results = measure(workload, names, options.seconds, options.warm_up)
        print(
            f"{workload}: {1000 * results['bare'][:, 0].mean():.1f} ms a step, {len(results['bare'])} rounds"
        )
        for name in names[1:]:
            against = CONTENDERS[name].against
            base, (times, reported) = results[against][:, 0], results[name].T
            own = f"; reports {100 * reported.sum() / base.sum():.1f}%" if reported.any() else ""
            print(f"  {name:12} adds {added(times, base)} to {against}{own}", flush=True)


if __name__ == "__main__":
    main()
