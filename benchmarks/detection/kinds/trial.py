"""One run's seed and fault. The general faults are planted through torch's hooks, so they suit any loop."""

import hashlib
import random
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradlens_otel as gl

TRAININGS = {}  # by name: a function of a trial that gives the incidents, and the faults to plant in it
QUIET = {"serve": False, "store": False}


def training(*faults):
    def register(train):
        TRAININGS[train.__name__] = (train, faults)
        return train

    return register


class Trial:
    """`nan` poisons a weight, `weights` multiplies them all by 30, and `rate` the learning rate by 1,000.

    A training plants any other fault itself.
    """

    def __init__(self, seed, fault):
        self.seed, self.fault = seed, fault
        self.onset = self.step = 0
        self.digest = None  # of all that its optimizers trained, once it has ended
        self._struck, self._optimizers = set(), {}

    def __enter__(self):
        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.manual_seed(self.seed)
        self._hook = register_optimizer_step_pre_hook(self._strike)
        return self

    def __exit__(self, *_):
        self._hook.remove()
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if weights := [one.detach().numpy().tobytes() for group in groups for one in group["params"]]:
            self.digest = hashlib.sha256(b"".join(weights)).hexdigest()
        self._optimizers = {}

    def choose(self, *values):
        """Sizes and rates differ from seed to seed."""
        return random.choice(values)

    def plan(self, steps):
        self.onset = steps * 2 // 3

    def steps(self, count):
        """A run with a general fault ends 200 steps after it."""
        self.plan(count)
        early = self.fault in ("nan", "weights", "rate")
        for self.step in range(1, min(count, self.onset + 200) + 1 if early else count + 1):  # noqa: B020
            yield self.step

    def has(self, fault):
        return self.fault == fault and self.step >= self.onset > 0

    @torch.no_grad()
    def _strike(self, optimizer, *_):
        self._optimizers[optimizer] = None
        if not self.has(self.fault) or id(optimizer) in self._struck:
            return
        self._struck.add(id(optimizer))
        for group in optimizer.param_groups:
            if self.fault == "rate":
                group["lr"] *= 1000
            for weight in group["params"]:
                if self.fault == "weights":
                    weight.data *= 30
                elif self.fault == "nan":
                    weight.data.view(-1)[0] = torch.nan


def watch(model):
    return gl.watch(model, **QUIET)


def mlp(*sizes, activation=nn.ReLU):
    layers = [one for pair in pairwise(sizes) for one in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
