"""The costs beside a step's: watch(), a disabled monitor, a very large model's series, and frantic scraping.

python -m benchmarks.limits [--seconds 20]
"""

import argparse
import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
import torch
from torch.nn import functional as F

import gradlens_otel as gl
from benchmarks.overhead import added
from benchmarks.workloads import WORKLOADS, transformer
from tests.support.web import fetch, scrape

FIRST_WATCH = """
import time, torch
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(300)))
began = time.perf_counter()
import gradlens_otel as gl
gl.watch(model, port=0)
print(time.perf_counter() - began)
"""


def train(workload, monitor, seconds):
    """The seconds per step on the clock, so that waiting for the interpreter's lock counts."""
    model, inputs, targets = workload
    began, steps = time.perf_counter(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    while (taken := time.perf_counter() - began) < seconds:
        loss = F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss)
        steps += 1
    return taken / steps


def client(url, wanted, answered):
    while wanted.wait():
        began = time.monotonic()
        answered.value += fetch(f"{url}/metrics")[0] == 200
        time.sleep(max(0.0, began + 0.02 - time.monotonic()))


def under_scraping(name, seconds):
    context, workload = multiprocessing.get_context("spawn"), WORKLOADS[name]()
    wanted, answered = context.Event(), context.Value("i", 0)
    with gl.watch(workload[0], port=0, linger=0) as monitor:
        process = context.Process(target=client, args=(monitor.url, wanted, answered), daemon=True)
        process.start()
        train(workload, monitor, 10)
        times = np.zeros((2, round(seconds * 2)))
        for turn in range(times.shape[1]):
            for scraped in np.random.default_rng(turn).permutation(2):
                wanted.set() if scraped else wanted.clear()
                times[scraped, turn] = train(workload, monitor, 0.5)
        process.terminate()
    return f"{answered.value / seconds:.0f} answers a second add {added(times[1], times[0])}"


def series(blocks):
    workload = transformer(blocks, 8, 1, (2, 128))()
    with gl.watch(workload[0], port=0, linger=0) as monitor:
        train(workload, monitor, 10)
        monitor.get_stats()
        return len(list(workload[0].parameters())), len(scrape(monitor.url).samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        firsts = [float(subprocess.check_output([sys.executable, "-c", FIRST_WATCH])) for _ in range(5)]
        print(f"The import and the first watch(): {np.median(firsts):.2f} s")
        off, loss = gl.watch(torch.nn.Linear(1, 1), enabled=False), torch.ones(())
        print(
            f"log() of a disabled monitor: {timeit.timeit(lambda: off.log(loss, samples=1)):.2f} microseconds"
        )
        print("{:,} tensors give {:,} series".format(*series(833)))
        for name in ("mlp", "deep"):
            print(f"{name}, scraped 50 times a second: {under_scraping(name, options.seconds)}", flush=True)


if __name__ == "__main__":
    main()
