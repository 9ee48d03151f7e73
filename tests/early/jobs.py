"""A small regression for the tests of protection, and optimizers that are not torch's."""

import copy

import torch
from torch import nn


class Filling(torch.optim.SGD):
    """Takes a missing gradient for zero, counts in its group, and moves the weights after its parent has."""

    def step(self, closure=None):
        closure and closure()
        group = self.param_groups[0]
        for one in group["params"]:
            one.grad = torch.zeros_like(one) if one.grad is None else one.grad
        super().step()
        group["count"] = group.get("count", 0) + 1
        for one in group["params"]:
            one.data.mul_(1 - 1e-4 * group["count"])


class Lookahead(torch.optim.Optimizer):
    """Has an inner optimizer, keeps slow weights outside its state, and needs every gradient."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(weights := list(parameters), 1e-2)
        super().__init__(weights, {})
        self.param_groups, self.slow = self.inner.param_groups, [one.detach().clone() for one in weights]

    def step(self, closure=None):
        self.inner.step(closure)
        for slow, one in zip(self.slow, self.param_groups[0]["params"], strict=True):
            one.data.copy_(slow.lerp_(one.data - 1e-3 * one.grad, 0.5))


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=0.01),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 5e-3, fused=True),
    "fused_sgd": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9, fused=True),
    "filling": lambda parameters: Filling(parameters, 0.02, momentum=0.9, weight_decay=0.01),
    "lookahead": Lookahead,
}


class Job:
    def __init__(self, optimizer="fused", style="plain", scale=256.0):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
        self.optimizer, self.style = OPTIMIZERS[optimizer](self.model.parameters()), style
        self.scaler = torch.amp.GradScaler("cpu", scale, enabled=style == "scaler")

    def step(self, number, inputs=1.0, weight=1.0):
        x = torch.randn(64, 9, generator=torch.Generator().manual_seed(number))

        def closure():
            self.optimizer.zero_grad()
            error = self.model(inputs * x[:, :8]) - x[:, :1].abs() - 0.5 * x[:, 8:]
            self.loss = weight * error.square().mean()
            self.scaler.scale(self.loss).backward()
            return self.loss

        if self.style == "closure":
            self.optimizer.step(closure)
        else:
            closure()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self.loss

    def spiked_step(self, number, at=100):
        """Two steps from `at` have a thousand times the rate."""
        for group in self.optimizer.param_groups:
            group["lr"] = 5.0 if at <= number < at + 2 else 5e-3
        return self.step(number)

    def state(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()["state"]))


def same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def pages(monitor):
    return [one.kind for one in monitor.incidents() if one.severity == "critical"]


def rollbacks(monitor):
    return sum("went back" in one.message for one in monitor.incidents())
