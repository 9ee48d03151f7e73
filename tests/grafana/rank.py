"""One rank of a real run that uses every feature: python rank.py FOLDER RANK. It trains until it is killed.

Once FOLDER/fault exists, the gradients of one block explode.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradlens_otel as gl

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=2)
os.environ["GRADLENS_PEAK_FLOPS"] = "1e11"
torch.manual_seed(rank)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(12))
        self.squash = nn.Tanh()
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        groups = x.view(4, 16, 16)
        x = x + 0.01 * nn.functional.scaled_dot_product_attention(groups, groups, groups).view_as(x)
        self.blocks[0](x).topk(2)  # as a router does
        for block in self.blocks:
            x = x + 0.1 * block(x.relu())
        return self.head(self.squash(x))


def batches():
    while True:
        time.sleep(0.01 if rank else 0.002)
        yield torch.randn(64, 16)


model = nn.parallel.DistributedDataParallel(net := Net())
net.blocks[7].weight.register_hook(lambda gradient: gradient * (1e5 if (folder / "fault").exists() else 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=8)

with gl.watch(
    model, run="two-ranks", port=0, file_sd=folder / "targets", directory=folder / "runs", total_steps=10**6
) as monitor:
    for step, batch in zip(itertools.count(1), monitor.track(batches())):
        loss = (model(batch) - batch[:, :1] - torch.randn(64, 1)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        monitor.log(loss, {"eval_loss": loss.detach().sqrt()}, samples=64, tokens=1024)
        if step % 100 == 0:
            with monitor.phase("checkpoint"):
                torch.save(net.state_dict(), folder / f"{rank}.pt")
            monitor.checkpoint(folder / f"{rank}-{step}.pt")
