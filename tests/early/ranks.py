"""One of two ranks. Rank 1 alone gets a bad batch, and later the learning rate leaps."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import gradlens_otel as gl
from tests.support.device import fake_device

QUIET = {"serve": False, "store": False}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def train(model, fused=False):
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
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


def uneven(protect):
    """Rank 1 has two more batches."""
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    with gl.watch(model, protect=protect, **QUIET) as monitor, model.join():
        for _ in range(5 + 2 * rank):
            (loss := model(torch.randn(4, 8)).square().mean()).backward()
            optimizer.step()
            monitor.log(loss)
    return [one.tolist() for one in model.parameters()]


def apart():
    """Each rank trains a model of its own, for as long as it likes."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    with gl.watch(model, protect="rollback", **QUIET) as monitor:
        for _ in range(3 + 2 * rank):
            (loss := model(torch.randn(4, 8)).square().mean()).backward()
            optimizer.step()
            monitor.log(loss)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    found = {"ddp": train(nn.parallel.DistributedDataParallel(network()))}
    found["fsdp2"] = train(fully_shard(network(), mesh=init_device_mesh("cpu", (2,))))
    with pytest.MonkeyPatch.context() as patch:
        fake_device(patch)
        found["ddp, flagged"] = train(nn.parallel.DistributedDataParallel(network()), fused=True)
        found["fsdp2, flagged"] = train(
            fully_shard(network(), mesh=init_device_mesh("cpu", (2,))), fused=True
        )
    apart()
    found["joins"] = uneven("rollback") == uneven(None)
    try:
        gl.watch(FullyShardedDataParallel(network(), device_id=torch.device("cpu")), protect="skip", **QUIET)
    except gl.SettingError as error:
        found["fsdp1"] = str(error)
    Path(f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
