"""`gl.diagnose`, with NaN planted at each place where it can begin."""

import math

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from tests.support.training import counting_backend, mlp


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, nn.Linear(16, 16)

    def forward(self, x):
        return self.inner(self.function(x))


def found(model, x=None, loss=torch.sum, backward=False):
    def step():
        value = loss(model(torch.randn(32, 8) if x is None else x))
        return value.backward() if backward else value

    diagnosis = gl.diagnose(model, step)
    assert not nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks
    return diagnosis.layer, diagnosis.source


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("kind", [Apply, Block])
@pytest.mark.parametrize(
    ("function", "source"),
    [(lambda x: (x - 1).log(), "forward"), (torch.log, "forward"), (torch.sqrt, "backward")],
)
def test_an_unsafe_operation_is_found_in_its_module(function, source, kind, backward):
    model = mlp()
    model[2] = kind(function)
    assert found(model, backward=backward) == ("2", source)


def test_the_other_sources():
    model = mlp()
    assert found(model) == (None, None)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert found(model, torch.full((2, 8), math.nan)) == ("0", "input")
    assert found(model, loss=lambda y: (-y.abs()).log().sum()) == (None, "loss")
    for backward in (False, True):
        assert found(model, loss=lambda y: (y * 0).sqrt().sum(), backward=backward) == (None, "backward")
    model[2].bias.data[3] = math.nan
    assert found(model) == ("2", "weight")
    assert found(torch.compile(model, backend="eager")) == ("2", "weight")


@pytest.mark.parametrize("warm", [True, False])
def test_a_compiled_model_is_looked_into_and_stays_compiled(warm):
    backend, graphs, runs = counting_backend()
    plain, x = mlp(), torch.randn(32, 8)
    model = torch.compile(plain, backend=backend, fullgraph=True)
    if warm:
        model(x)
    assert repr(gl.audit_dead_units(model, [x])) == repr(gl.audit_dead_units(plain, [x])) != "{}"
    plain[2].bias.data[3] = math.nan
    assert found(model, x) == ("2", "weight")
    model(x)
    assert (len(graphs), len(runs)) == (1, 1 + warm)


def test_an_update_that_ruins_the_weights():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    diagnosis = gl.diagnose(model, lambda: (model(torch.zeros(4, 8)).sum().backward(), optimizer.step()))
    assert (diagnosis.layer, diagnosis.source) == ("0", "update")


def test_an_attention_mask_is_no_fault():
    model, mask = nn.TransformerEncoderLayer(8, 2, 16), nn.Transformer.generate_square_subsequent_mask(5)
    assert not gl.diagnose(model, lambda: model(torch.randn(5, 2, 8), mask).square().sum())


def test_errors_in_the_step_come_through():
    model = mlp()
    with pytest.raises(ZeroDivisionError):
        gl.diagnose(model, lambda: 1 / 0)
    with pytest.raises(ValueError, match="did not call the model"):
        gl.diagnose(model, lambda: 1.0)
