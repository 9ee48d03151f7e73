"""Makes a stored run whose every figure follows from its step. A release's run is made once, and never anew.

mkdir release-X && cd release-X && for attempt in 1 2; do PYTHONPATH=<X's source> python ../recipe.py $attempt; done
"""

import math
import os
import sys
from contextlib import suppress
from unittest import mock

import torch
from torch import nn

import gradlens_otel as gl

ATTEMPTS = {1: range(1, 801), 2: range(701, 1001)}
CHECKPOINTS = (700, 850, 904)
EXPLOSION = range(901, 909)
RATE = 1e-6


def model():
    """With a gradient of 1 in every weight, its layers' norms are 4 and 2."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))


def loss_at(step):
    return 1 + 500 / (step + 100) + 0.02 * math.sin(step)


def gradient_at(step):
    return (1 + 0.1 * math.cos(step)) * (1000 if step in EXPLOSION else 1)


def train(network, monitor, steps):
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for step in steps:
        if step % 100 == 1:
            monitor.mark(epoch=step // 100)
        (gradient_at(step) * sum(weight.sum() for weight in network.parameters())).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss_at(step), {"accuracy": step / 2000}, step=step, samples=32)
        if step % 100 == 0:
            monitor.log_metrics({"eval_loss": 1 + 600 / step})
            monitor.get_stats()  # waits for the worker, so that no step is dropped
        if step in CHECKPOINTS:
            torch.save(network.state_dict(), f"step-{step}.pt")
            monitor.checkpoint(f"step-{step}.pt")


def main(attempt):
    os.environ["NODE_NAME"] = f"node-{attempt}"
    network = model()
    with (
        suppress(ConnectionError),
        mock.patch("os.path.abspath", os.path.normpath),  # so the checkpoints are found from any copy
        gl.watch(network, run="run", directory=".", serve=False, labels={"team": "speech"}) as monitor,
    ):
        train(network, monitor, ATTEMPTS[attempt])
        if attempt == 1:
            raise ConnectionError("the data server went away")


if __name__ == "__main__":
    main(int(sys.argv[1]))
