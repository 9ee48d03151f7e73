"""A script that knows nothing of the monitor: gradlens-otel run -- python unchanged.py"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())

for x in torch.utils.data.DataLoader(torch.randn(640, 16), batch_size=32):
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
