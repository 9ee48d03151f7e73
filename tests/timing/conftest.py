"""A loop on a clock that moves only when it is told to, so that every part's time is known exactly."""

from collections import Counter

import pytest
import torch
from torch import nn

from gradlens_otel.loop.stopwatch import Stopwatch
from tests.support.device import fake_device

USUAL = {"data": 1.0, "forward": 2.0, "backward": 4.0, "optimizer": 8.0, "other": 16.0}


class Job:
    def __init__(self, monkeypatch):
        self.now, self.seconds, self.device, self._patch = 1e9, Counter(USUAL), None, monkeypatch
        monkeypatch.setattr(Stopwatch.__init__, "__defaults__", (lambda: self.now,))
        job = self

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)

            def forward(self, x):
                return self.last(torch.ops.job.spend(self.first(x).relu())).square().mean()

        self.model = Model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
        self.optimizer.register_step_post_hook(lambda *_: job.spend("optimizer"))

    def on_a_device(self):
        self.device = fake_device(self._patch, clock=lambda: self.now, sleep=self.sleep)
        return self.device

    def sleep(self, seconds):
        self.now += seconds

    def spend(self, part):
        queued = self.device is not None and part in ("forward", "backward", "optimizer")
        (self.device.launch if queued else self.sleep)(self.seconds[part])

    def loader(self, batches, **options):
        def collate(rows):
            self.spend("data")
            return torch.stack(rows)

        return torch.utils.data.DataLoader(torch.randn(4 * batches, 8), 4, collate_fn=collate, **options)

    def step(self, monitor, x, forward=None):
        (loss := (self.model if forward is None else forward)(x)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.spend("other")
        monitor.log(loss)

    def train(self, monitor, steps, forward=None):
        for x in self.loader(steps):
            self.step(monitor, x, forward)


_running = []


@torch.library.custom_op("job::spend", mutates_args=())
def _spend(x: torch.Tensor) -> torch.Tensor:
    _running[-1].spend("forward")
    return x.clone()


@torch.library.custom_op("job::spend_back", mutates_args=())
def _spend_back(x: torch.Tensor) -> torch.Tensor:
    _running[-1].spend("backward")
    return x.clone()


_spend.register_fake(torch.empty_like)
_spend_back.register_fake(torch.empty_like)
_spend.register_autograd(lambda _, gradient: _spend_back(gradient))


@pytest.fixture
def job(monkeypatch):
    _running.append(Job(monkeypatch))
    yield _running[-1]
    _running.pop()


def per_step(timing):
    """Garbage and compiling go by the real clock."""
    return {
        part: spent / timing.steps for part, spent in timing.seconds.items() if part not in ("gc", "compile")
    }
