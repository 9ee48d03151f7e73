"""Stop every rank at the same step after a critical incident: torchrun --nproc-per-node 2 stop_all_ranks.py

A callback runs on one rank, and perhaps a step later than on another. If it raised StopTraining there, the
others would wait in their next collective. So it only sets a flag, and the loop lets the ranks agree.
"""

import torch
import torch.distributed as dist
from torch import nn

import gradlens_otel as gl

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
critical = []

with gl.watch(model) as monitor:
    monitor.on_incident(lambda incident: incident.severity == "critical" and critical.append(incident))
    for step in range(1, 1001):
        x = torch.randn(32, 16)
        if (step, dist.get_rank()) == (25, 1):
            x[0, 0] = torch.nan  # the fault
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss)

        if step % 10 == 0:
            votes = torch.tensor(len(critical))
            dist.all_reduce(votes)
            if votes:
                print(f"rank {dist.get_rank()} stops at step {step}\n", end="")
                break

dist.destroy_process_group()
