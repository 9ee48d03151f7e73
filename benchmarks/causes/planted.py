"""Kinds of NaN and spike. Each is in a row of the data, or in a module that goes wrong at one step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Site(nn.Module):
    """Where a fault may be: a module by itself, or a block with layers around the operation."""

    margin = 1.0  # from the values at which it fails; 0 in the faulty step

    def __init__(self, up=None, down=None):
        super().__init__()
        self.up, self.down = up or torch.positive, down or torch.positive

    def forward(self, x):
        return self.down(self.up(x))


class Logarithm(Site):
    def forward(self, x):
        return self.down(torch.log(self.up(x).relu() + self.margin))


class Division(Site):
    def forward(self, x):
        x = self.up(x)
        return self.down(x / (x.relu() + self.margin))


class EmptyRow(Site):
    def forward(self, x):
        x = self.up(x)
        hidden = torch.zeros(x.size(1), x.size(1), dtype=torch.bool)
        hidden[2] = not self.margin
        return self.down(x + (x @ x.mT / 8).masked_fill(hidden, -math.inf).softmax(-1) @ x)


class Half(Site):
    def forward(self, x):
        x = self.up(x)
        wide = (x * (1 if self.margin else 3000)).half()
        return self.down(x + 0.01 * (wide @ wide.mT).float().mean(-1, keepdim=True))


class Root(Site):
    def forward(self, x):
        x = self.up(x)
        return self.down(x + (x.square().sum(-1, keepdim=True) * self.margin + self.margin).sqrt() / 8)


class Exponential(Site):
    def forward(self, x):
        x = self.up(x)
        return self.down(x + torch.exp(x.tanh() + 200 * (1 - self.margin)))


def _spoil(tensor, change):
    def plant(data, batch):
        data[tensor][batch[3]] = change(data[tensor][batch[3]])
        return [batch[3]]

    return plant


def _mask_labels(data, batch):
    data[1][batch] = -100
    return batch


def _ruin_a_weight(model, optimizer):
    next(model.parameters()).data.view(-1)[0] = math.nan


def _leap(model, optimizer):
    optimizer.param_groups[0]["lr"] *= 1e4


class Planted(NamedTuple):
    site: type[Site] = Site
    module: str | None = "site"  # or "first", for the first layer; None for the loss; "" if all stays finite
    data: Callable | None = None  # spoils the dataset, given the places of a batch, and gives the culprits
    act: Callable | None = None  # on the model and the optimizer, before the step


PLANTED = {
    "nan_input": Planted(
        module="first", data=_spoil(0, lambda x: x.index_fill(1, torch.tensor([2]), math.nan))
    ),
    "infinite_target": Planted(module=None, data=_spoil(2, lambda y: y + math.inf)),
    "masked_labels": Planted(module=None, data=_mask_labels),
    "huge_input": Planted(module="", data=_spoil(0, lambda x: x * 1e3)),
    "huge_target": Planted(module="", data=_spoil(2, lambda y: y + 100)),
    "log": Planted(Logarithm),
    "division": Planted(Division),
    "empty_softmax": Planted(EmptyRow),
    "half_overflow": Planted(Half),
    "sqrt_backward": Planted(Root),
    "exp_overflow": Planted(Exponential),
    # No batch and no operation is to blame for these two.
    "ruined_weight": Planted(module="", act=_ruin_a_weight),
    "rate_leap": Planted(module="", act=_leap),
}
