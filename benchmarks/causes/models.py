"""Models with a place for a planted fault. Each takes rows of 6 positions by 8 features, and gives 5 numbers for each.

The rules were written against `DEVELOPMENT`. A held-out model that a rule is changed for moves there.
"""

import torch
from torch import nn


def perceptron(site):
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16), site(), nn.Linear(16, 5))


def blocks(site):
    middle = site(nn.Linear(16, 16), nn.Linear(16, 16))
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), middle, nn.Tanh(), nn.Linear(16, 5))


class Convolutional(nn.Module):
    def __init__(self, site):
        super().__init__()
        self.stem = nn.Conv1d(8, 24, 3, padding=1)
        self.stage = nn.Sequential(
            nn.Conv1d(24, 24, 3, padding=1, bias=False), nn.GroupNorm(4, 24), nn.SiLU()
        )
        self.neck = nn.Sequential(nn.Dropout(0.1), site(), nn.Mish())
        self.head = nn.Linear(24, 5)

    def forward(self, x):
        x = self.stem(x.mT)
        return self.head(self.neck((x + self.stage(x)).mT))


class Encoder(nn.Module):
    """Its modules are declared in another order than they run in."""

    def __init__(self, site):
        super().__init__()
        self.embed, self.head, self.norm = nn.Linear(8, 16), nn.Linear(16, 5), nn.LayerNorm(16)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(16, 2, 32, 0.05, batch_first=True) for _ in range(2)
        )
        self.adapter = site(nn.Linear(16, 12, bias=False), nn.Linear(12, 16, bias=False))

    def forward(self, x):
        x = self.layers[0](self.embed(x))
        return self.head(self.norm(self.layers[1](x + self.adapter(x))))


class Recurrent(nn.Module):
    """The fault comes after its last parameter."""

    def __init__(self, site):
        super().__init__()
        self.cell, self.out, self.link = nn.GRU(8, 20, batch_first=True), nn.Linear(20, 5), site()
        self.skip = nn.Parameter(torch.zeros(5))

    def forward(self, x):
        return self.link(self.out(self.cell(x)[0]) + self.skip * x[..., :5])


class Gated(nn.Module):
    """Blocks as in Llama's MLP, with one that mixes the positions."""

    def __init__(self, site):
        super().__init__()
        self.embed, self.mix = nn.Linear(8, 16, bias=False), nn.Linear(6, 6)
        self.norm, self.gate, self.up = nn.RMSNorm(16), nn.Linear(16, 32), nn.Linear(16, 32)
        self.inner, self.down, self.head = site(), nn.Linear(32, 16), nn.Linear(16, 5)

    def forward(self, x):
        x = self.embed(x)
        y = self.norm(x + self.mix(x.mT).mT)
        return self.head(x + self.down(self.inner(nn.functional.silu(self.gate(y)) * self.up(y))))


class Hourglass(nn.Module):
    """A small U-Net with batch statistics."""

    def __init__(self, site):
        super().__init__()
        self.enter = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.LeakyReLU())
        self.low = nn.Sequential(nn.Conv2d(6, 12, 2, 2, bias=False), nn.BatchNorm2d(12), nn.ReLU())
        self.rise = nn.ConvTranspose2d(12, 6, 2, 2)
        self.leave = site(nn.Linear(96, 16), nn.Linear(16, 5))

    def forward(self, x):
        x = self.enter(x[:, None])
        return self.leave(torch.cat([x, self.rise(self.low(x))], 1).transpose(1, 2).flatten(2))


class TwoTowers(nn.Module):
    """The fault is in one of two branches, of which the other is a bidirectional LSTM."""

    def __init__(self, site):
        super().__init__()
        self.stem = nn.Linear(8, 12)
        self.memory = nn.LSTM(12, 8, batch_first=True, bidirectional=True)
        self.tower = nn.Sequential(nn.Linear(12, 16), nn.ELU(), site(nn.Linear(16, 16)), nn.Linear(16, 16))
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.tower(x) + self.memory(x)[0])


# The model, and its optimizer.
DEVELOPMENT = {
    "perceptron": (perceptron, lambda parameters: torch.optim.AdamW(parameters, 3e-3)),
    "blocks": (blocks, lambda parameters: torch.optim.SGD(parameters, 0.02)),
    "convolutional": (Convolutional, lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9)),
    "encoder": (Encoder, lambda parameters: torch.optim.Adam(parameters, 2e-3)),
    "recurrent": (Recurrent, lambda parameters: torch.optim.RMSprop(parameters, 2e-3)),
}
HELD_OUT = {
    "gated": (Gated, lambda parameters: torch.optim.AdamW(parameters, 2e-3, betas=(0.9, 0.95))),
    "hourglass": (Hourglass, lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9, nesterov=True)),
    "towers": (TwoTowers, lambda parameters: torch.optim.Adagrad(parameters, 0.03)),
}
