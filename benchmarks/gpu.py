"""What the monitor adds to GPT-2 124M in bf16 on a GPU: time, synchronisations and kernel launches.

python -m benchmarks.gpu [--rounds 30] [--mode eager|compiled|cuda-graphs]...

It exits with 1 if the monitor adds a synchronisation, or changes how many CUDA graphs are launched.
`--device cpu --tiny` only shows that the script runs.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import gradlens_otel as gl
from benchmarks.overhead import added

MODES = {"eager": None, "compiled": "default", "cuda-graphs": "reduce-overhead"}
CALLS = {
    "synchronisations": "Synchronize",
    "kernel launches": "LaunchKernel",
    "graph launches": "GraphLaunch",
}


class Job:
    def __init__(self, options, mode, directory, watched):
        torch.manual_seed(0)
        self.device = torch.device(options.device)
        config = GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64) if options.tiny else GPT2Config()
        model = GPT2LMHeadModel(config).to(self.device).train()
        self.tokens = torch.randint(
            config.vocab_size, (2, 8) if options.tiny else (8, 1024), device=self.device
        )
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        self.model = model if MODES[mode] is None else torch.compile(model, mode=MODES[mode])
        self.monitor = gl.watch(self.model, port=0, linger=0, directory=directory, run=mode, enabled=watched)

    def train(self, steps):
        """The seconds per step. The one wait for the device is the same with and without the monitor."""
        began = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(self.device.type, torch.bfloat16):
                loss = self.model(self.tokens, labels=self.tokens, use_cache=False).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.monitor.log(loss, tokens=self.tokens.numel())
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    def calls(self, steps):
        with torch.profiler.profile() as profile:
            self.train(steps)
        names = Counter(event.name for event in profile.events())
        return {
            label: sum(n for name, n in names.items() if part in name) / steps
            for label, part in CALLS.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--mode", action="append", choices=MODES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no GPU here.")
    harmed = False
    for mode in options.mode or MODES:
        with tempfile.TemporaryDirectory() as directory:
            jobs, times = [], []
            for watched in (False, True):
                jobs.append(job := Job(options, mode, directory, watched))
                job.train(450 if watched else 20)
                times.append([])
            for _ in range(options.rounds):
                for watched in random.sample((0, 1), 2):
                    times[watched].append(jobs[watched].train(20))
            bare, ours = (job.calls(100) for job in jobs)
            jobs[1].monitor.close()
        print(f"{mode}: {1000 * np.mean(times[0]):.1f} ms a step; adds {added(*map(np.array, times[::-1]))}")
        for label in CALLS:
            print(f"  {label} a step: {bare[label]:.2f} bare, {ours[label]:.2f} watched")
        harmed |= (
            ours["synchronisations"] > bare["synchronisations"]
            or ours["graph launches"] != bare["graph launches"]
        )
    return int(harmed)


if __name__ == "__main__":
    sys.exit(main())
