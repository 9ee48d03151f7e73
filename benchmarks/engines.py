"""What the monitor adds to a step of `gpt` under ZeRO-3 and FSDP1, on two gloo ranks.

python -m benchmarks.engines [--steps 300] [zero3] [fsdp1]

Each rank trains three copies in shuffled turns: a watched one, a bare one, and a second bare one that shows the noise.
Times are CPU times of rank 0, over all steps after the first 20, sampled ones included.
`make engines` installs DeepSpeed.
"""

import argparse
import json
import os
import random
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

import gradlens_otel as gl
from benchmarks.workloads import WORKLOADS
from tests.engines import deepspeed_ranks
from tests.support import engines
from tests.support.ranks import end, start_ranks

WARM_UP = 20


def zero3(model):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine, lambda loss: (engine.backward(loss), engine.step())


def fsdp1(model):
    def policy(**named):
        return size_based_auto_wrap_policy(**named, min_num_params=500_000)

    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return model, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


def background_seconds():
    ours = (one for one in threading.enumerate() if one.name.startswith("gradlens"))
    return sum(time.clock_gettime(time.pthread_getcpuclockid(one.ident)) for one in ours)


def measure(wrap, steps):
    copies = {}
    for name in ("watched", "bare", "noise"):
        torch.manual_seed(0)
        model, x, y = WORKLOADS["gpt"]()
        copies[name] = wrap(model)
    seconds, order = dict.fromkeys(copies, 0.0), random.Random(0)

    def train(name):
        (model, update), began = copies[name], time.thread_time()
        update(loss := torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten()))
        if name == "watched":
            monitor.log(loss)
        return time.thread_time() - began

    with gl.watch(copies["watched"][0], port=0, linger=0) as monitor:
        for step in range(WARM_UP + steps):
            if step == WARM_UP:
                seconds = dict.fromkeys(copies, 0.0)
            for name in order.sample(list(copies), 3):
                seconds[name] += train(name)
        # Those threads also wake by the clock, so their time is taken while only the watched copy trains.
        background, began = background_seconds(), time.monotonic()
        own = sum(train("watched") for _ in range(steps))
        seconds |= {
            "background": background_seconds() - background,
            "own": own,
            "wall": time.monotonic() - began,
        }
        assert monitor.get_stats()["global_grad_norm"] > 0
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("engines", nargs="*", default=["zero3", "fsdp1"])
    options = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        if options.engines == ["zero3"]:
            deepspeed_ranks.join()
        seconds = measure(globals()[options.engines[0]], options.steps)
        Path(f"{dist.get_rank()}.json").write_text(json.dumps(seconds))
        return dist.barrier()
    for engine in options.engines:
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["-m", "benchmarks.engines", f"--steps={options.steps}", engine]
            ranks = start_ranks(
                2, arguments, Path(folder), lambda r: engines.ENVIRONMENT | {"LOCAL_RANK": str(r)}
            )
            try:
                assert [one.wait() for one in ranks] == [0, 0], Path(folder, "0.log").read_text()
            finally:
                end(ranks)
            seconds = json.loads(Path(folder, "0.json").read_text())
        bare, background = seconds["bare"], seconds["background"]
        print(
            f"{engine}: a step takes {1000 * bare / options.steps:.0f} ms, and the training thread gets "
            f"{seconds['watched'] / bare - 1:+.1%}, with noise of {seconds['noise'] / bare - 1:+.1%}. "
            f"The monitor's threads take {background / seconds['own']:.1%} of that thread's time, "
            f"and {background / seconds['wall']:.1%} of the wall clock's.",
            flush=True,
        )


if __name__ == "__main__":
    main()
