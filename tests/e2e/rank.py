"""One rank of a job that trains until it is killed. Files named slow-RANK and hang-RANK make it do that."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

import gradlens_otel as gl
from tests.support.training import mlp

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0)


def batches():
    while True:
        time.sleep(0.3 if Path(f"slow-{dist.get_rank()}").exists() else 0.1)
        while Path(f"hang-{dist.get_rank()}").exists():
            time.sleep(0.05)
        yield torch.randn(32, 8)


with gl.watch(model, run="job", store=False, stall_after=3) as monitor:
    for x in monitor.track(batches()):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss)
