"""A small classifier in a correct loop, whose accuracy tells whether its weights are any good."""

import torch
from torch import nn

_TEACHER = torch.randn(12, 3, generator=torch.Generator().manual_seed(5))


def batch(size=64):
    x = torch.randn(size, 12)
    return x, (x @ _TEACHER + torch.randn(size, 3)).argmax(1)


class Classifier:
    def __init__(self, seed=0, rate=2e-3):
        torch.manual_seed(seed)
        self.model = nn.Sequential(
            nn.Linear(12, 24),
            nn.ReLU(),
            nn.Linear(24, 24),
            nn.ReLU(),
            nn.Linear(24, 24),
            nn.ReLU(),
            nn.Linear(24, 3),
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), rate)
        self.step = 0
        self.clear = self.optimizer.zero_grad

    def train(self, monitor, steps, penalty=lambda logits: 0, factor=1):
        for _ in range(steps):
            x, y = batch()
            logits = self.model(x)
            loss = factor * nn.functional.cross_entropy(logits, y) + penalty(logits)
            self.clear()
            loss.backward()
            self.optimizer.step()
            self.step += 1
            monitor.log(loss, step=self.step)

    def crush(self, logits):
        """A penalty that flattens the first layer."""
        return 400 * self.model[0].weight.abs().sum()

    def set_rate(self, rate):
        self.optimizer.param_groups[0]["lr"] = rate

    def save(self, monitor, path):
        torch.save({"step": self.step, "model": self.model.state_dict()}, path)
        monitor.checkpoint(path)

    def accuracy(self):
        x, y = batch(2000)
        return (self.model(x).argmax(1) == y).float().mean().item()


def serious(incidents):
    return [one for one in incidents if one.severity != "info"]
