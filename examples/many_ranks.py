"""The same two lines on every rank: torchrun --nproc-per-node 2 many_ranks.py ddp|fsdp2|tensor"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradlens_otel as gl

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
if sys.argv[1] == "tensor":
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
else:
    model = (
        dist.fsdp.fully_shard(model, mesh=mesh)
        if sys.argv[1] == "fsdp2"
        else nn.parallel.DistributedDataParallel(model)
    )
    torch.manual_seed(dist.get_rank())
optimizer = torch.optim.AdamW(model.parameters())

with gl.watch(model) as monitor:
    for x in torch.randn(20, 32, 16):
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss, samples=len(x))

print("gradient norm:", monitor.get_stats()["global_grad_norm"])
dist.destroy_process_group()
