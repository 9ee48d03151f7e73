"""What a step costs, in counts: they are steady where timings are not."""

import os
import sys

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from tests.support.device import Operations, fake_device
from tests.support.training import loss_of, mlp, serve, watch
from tests.support.web import scrape

OURS = os.path.dirname(gl.__file__)


class Deep(nn.ModuleList):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(8, 8) for _ in range(60))

    def forward(self, x):
        for layer in self:
            x = x + 0.1 * layer(x)
        return x


WAITING_FOR_THE_VERDICT = ("Worker.catch_up", "Worker._ask", "StepRecorder.poll", "Stopwatch.poll")


def calls_in(action):
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(OURS):
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("callback", [False, True], ids=["alone", "on_incident"])
@pytest.mark.parametrize("make", [mlp, Deep])
def test_an_unsampled_step_makes_at_most_50_calls(make, callback):
    model = make()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step():
        (loss := loss_of(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss, samples=32)

    with watch(model, activations_every=10**6) as monitor:
        if callback:
            monitor.on_incident(lambda incident: None)
        for _ in range(400):
            step()
        monitor.get_stats()
        steps = sorted((calls_in(step) for _ in range(50)), key=len)
        assert monitor.get_stats()["global_grad_norm"] > 0
    # Now and then a step also checks that the model is the same, or wakes a worker that has fallen behind.
    own = [name for name in steps[-10] if name not in WAITING_FOR_THE_VERDICT * callback]
    assert 10 < len(own) <= 50 + callback, steps[-10]  # the wait has a guard too


@pytest.mark.extended
def test_gpt2_takes_few_operations_on_a_device(monkeypatch):
    """Views launch nothing, and so are counted apart."""
    import transformers

    torch.manual_seed(0)
    sizes = {"n_layer": 12, "n_embd": 48, "n_head": 4, "vocab_size": 256, "n_positions": 64}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    optimizer, counts = torch.optim.AdamW(model.parameters()), []
    fake_device(monkeypatch)
    figures = []
    with serve(model, activations_every=7) as monitor:
        for _ in range(14):
            tokens = torch.randint(256, (4, 64))
            with Operations() as operations:
                (loss := model(tokens, labels=tokens).loss).backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.log(loss)
            counts.append(len(operations.names) - operations.views)
            monitor.get_stats()
            served = scrape(monitor.url)
            names = ("activation_max", "activation_rms", "sparsity_ratio", "dead_units_ratio", "weight_norm")
            figures.append([len(served.find(f"gradlens_layer_{name}")) for name in names])
        assert len(monitor.get_stats()["dead_units"]) == 49
    assert (0 < min(counts) <= 12, max(counts[7:]) <= 110, sum(counts[7:]) > 400) == (True,) * 3, counts
    assert figures[6:] == [[76, 76, 49, 49, 75]] * 8
