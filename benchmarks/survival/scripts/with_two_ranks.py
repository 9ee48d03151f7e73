"""A plain loop under DDP, in which rank 0 saves."""

import os
from datetime import timedelta

import faults
import task
import torch
import torch.distributed as dist

# A short wait is the one way in which torchrun learns of a rank that hangs. The default is 30 minutes.
dist.init_process_group("gloo", timeout=timedelta(seconds=15))
rank, model, done = dist.get_rank(), task.Model(), 0
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
if path := task.checkpoint_to_resume():
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
parallel = torch.nn.parallel.DistributedDataParallel(model)

os.makedirs("saves", exist_ok=True)
for step in range(done + 1, faults.STEPS + 1):
    faults.strike(step, parallel(task.rows(1, seed=2 * step + rank))).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % faults.SAVE_EVERY == 0:
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, f"saves/step-{step}.pt")
        dist.barrier()
if rank == 0:
    torch.save(model.state_dict(), "final.pt")
dist.barrier()
dist.destroy_process_group()
