"""The two lines, and the optional ones: python plain.py"""

import torch
from torch import nn

import gradlens_otel as gl

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(640, 16), batch_size=32)

with gl.watch(model) as monitor:
    for _ in range(3):
        for x in loader:
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss, samples=len(x))
        with monitor.phase("eval"), torch.no_grad():  # optional: keeps this out of the step time
            model(torch.randn(32, 16))

print(monitor.timing())
print("gradient norm:", monitor.get_stats()["global_grad_norm"])
