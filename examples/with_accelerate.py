"""python with_accelerate.py"""

import torch
from accelerate import Accelerator
from torch import nn

from gradlens_otel.integrations.accelerate import attach

accelerator = Accelerator()
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
loader = torch.utils.data.DataLoader(torch.randn(640, 16), batch_size=32)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
attach(accelerator)

for x in loader:
    accelerator.backward((model(x) - x.sum(1, keepdim=True)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
accelerator.end_training()
