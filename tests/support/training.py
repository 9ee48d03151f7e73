"""Small models, and references that share no code with the monitor."""

import math
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from tests.support.tools import ROOT


def watch(model, **settings):
    return gl.watch(model, **{"serve": False, "store": False} | settings)


def serve(model, **settings):
    return watch(model, **{"serve": True, "port": 0, "linger": 0} | settings)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def loss_of(model, rows=32, dtype=torch.float32):
    return (model(torch.randn(rows, 8, dtype=dtype)).float() - 1).square().mean()


def train(model, monitor, steps, optimizer=None, **logged):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss, **logged)


def float64_norms(model, scale=1.0):
    return {
        name.replace("_orig_mod.", ""): parameter.grad.to_dense().double().norm().item() / scale
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def assert_norms(monitor, expected):
    stats = monitor.get_stats()
    assert expected
    assert stats["grad_norm"] == pytest.approx(expected, rel=1e-5, abs=0)
    assert stats["global_grad_norm"] == pytest.approx(math.hypot(*expected.values()), rel=1e-5, abs=0)


def counting_backend():
    """Resets the compiler. Gives a backend, the graphs that it gets, and a list with an item for each run."""
    torch.compiler.reset()
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    return backend, graphs, runs


def python(script, *, wait=True, **environ):
    """Run a script in a process of its own. Gives the result, or the process if `wait` is false."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    options = {
        "text": True,
        "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "exporters")])} | environ,
    }
    if wait:
        return subprocess.run(command, capture_output=True, timeout=240, **options)
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
