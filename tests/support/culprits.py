"""A regression with a dataset in which one row can be spoiled."""

import math

import torch
from torch import nn
from torch.utils.data import TensorDataset

CULPRIT = 211


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))


def dataset(value=math.nan, rows=320, culprit=CULPRIT):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(1))
    y = x[:, :1].clone()
    if value is not None:
        x[culprit, 3] = value
    return TensorDataset(x, y)


def fit(model, monitor, batches, every=1, first=1, optimizer=None):
    """With an update for `every` batches."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for count, (x, y) in enumerate(batches, 1):
        (loss := (model(x) - y).square().mean()).backward()
        if count % every == 0:
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss, step=first - 1 + count // every)
