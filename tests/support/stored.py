"""Stored runs for tests: trained for real, or written from made-up figures when they must be long."""

import time

import numpy as np
import torch

from gradlens_otel.history.store.batch import Attempt, Batch, Module
from gradlens_otel.history.store.tables import StepTable
from gradlens_otel.history.store.writer import Writer
from tests.support.training import mlp, watch


def stored(model, directory, **settings):
    return watch(model, **{"store": True, "directory": directory, "run": "a"} | settings)


class Job:
    """A noisy regression that learns steadily, and can be saved and resumed."""

    def __init__(self, seed=0, rate=0.02):
        self.model = mlp(seed)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=rate)
        self.losses = []
        self.norms = []  # of each layer, in float64

    def train(self, monitor, steps, first=None, before_update=None, **logged):
        for count in range(steps):
            x = torch.randn(64, 8)
            loss = (self.model(x) - (2 + x[:, :4] + 0.5 * torch.randn(64, 4))).square().mean()
            (loss if before_update is None else before_update(loss)).backward()
            layers = [layer for layer in self.model if isinstance(layer, torch.nn.Linear)]
            self.norms.append(
                [torch.cat([p.grad.flatten() for p in one.parameters()]).double().norm() for one in layers]
            )
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.item())
            monitor.log(loss, step=None if first is None else first + count, **logged)

    def set_rate(self, rate):
        self.optimizer.param_groups[0]["lr"] = rate


class MadeUp:
    """Writes a rank's file through the real writer."""

    def __init__(self, folder, layers=4, limit=1e9, rank=0, world_size=1):
        folder.mkdir(parents=True, exist_ok=True)
        self.names = tuple(f"blocks.{place // 10}.layer{place % 10}" for place in range(layers))
        self.attempt = Attempt(
            folder.name, rank, world_size, "host", "0.1.0", "shape", time.time(), time.time()
        )
        modules = [Module(name, "Linear", 16, 16) for name in self.names]
        self.writer = Writer(folder / f"rank-{rank}.sqlite", limit, self.attempt, modules)
        self.step = 0
        self._random = np.random.default_rng(0)

    def add(self, count, spike=None, every=100, series=("gradient_norm", "weight_norm"), **more):
        """At step `spike`, the loss is 50 and the gradient norm 1,000, and so is the last layer's."""
        steps = np.arange(self.step + 1, self.step + count + 1, dtype=float)
        self.step += count
        noise = self._random.lognormal(0, 0.05, (3, count))
        values = np.stack(
            [steps, (2 + 4 / (1 + steps / 3000)) * noise[0], noise[1], 1e-3 + 0 * steps, noise[2]]
        )
        values[1:3, steps == spike] = [[50], [1000]]
        tables = [
            (
                "steps",
                StepTable(("time", "loss", "grad_norm", "learning_rate", "step_seconds"), steps, values),
            )
        ]
        sampled = steps[(steps % every == 0) | (steps == spike)]
        for name in series if len(sampled) else ():
            norms = self._random.lognormal(0, 0.1, (len(self.names), len(sampled)))
            norms[-1, sampled == spike] = 1000
            tables.append((name, StepTable(self.names, sampled, norms)))
        fields = vars(self.attempt) | {"first_step": 1, "last_step": self.step, "state": "finished"}
        self.writer.write(Batch(Attempt(**fields), tables, **more))

    def close(self):
        self.writer.close()
