"""A plain loop."""

import os

import faults
import task
import torch

model, done = task.Model(), 0
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
if path := task.checkpoint_to_resume():
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]

os.makedirs("saves", exist_ok=True)
for step in range(done + 1, faults.STEPS + 1):
    faults.strike(step, model(task.rows(1, seed=step))).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % faults.SAVE_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"saves/step-{step}.pt")
torch.save(model.state_dict(), "final.pt")
