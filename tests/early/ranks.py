"""One of two ranks. Rank 1 alone gets a bad batch, and later the learning rate leaps."""

import json
import math
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import gradlens_otel as gl

QUIET = {"serve": False, "store": False}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def train(model):
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    with gl.watch(model, protect="rollback", **QUIET) as monitor:
        for step in range(1, 240):
            optimizer.param_groups[0]["lr"] = 5.0 if step in (200, 201) else 5e-3
            x = torch.randn(64, 10) * (math.nan if (step, rank) == (100, 1) else 1)
            (loss := (model(x[:, :8]) - x[:, :2].abs() - 0.5 * x[:, 8:]).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss)
    weights = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.parameters()]
    return {
        "told": [one.message for one in monitor.incidents() if one.kind == "protection"],
        "pages": sum(one.severity == "critical" for one in monitor.incidents()),
        "largest": max(one.abs().max().item() for one in weights),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    found = {"ddp": train(nn.parallel.DistributedDataParallel(network()))}
    found["fsdp2"] = train(fully_shard(network(), mesh=init_device_mesh("cpu", (2,))))
    try:
        gl.watch(FullyShardedDataParallel(network(), device_id=torch.device("cpu")), protect="skip", **QUIET)
    except gl.SettingError as error:
        found["fsdp1"] = str(error)
    Path(f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
