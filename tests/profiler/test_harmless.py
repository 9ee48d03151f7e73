"""Profiling leaves everything as it was, and says what is wrong with a bad input."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import gradlens_otel as gl
from gradlens_otel.profiler import ProfileError
from tests.support.training import counting_backend, mlp


class Restless(nn.Module):
    """Its forward pass changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8, max_norm=0.5)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.utils.spectral_norm(nn.Linear(8, 8))
        self.normalise = lambda x: self.norm(x)
        self.calls, self.seen, self.lock = 0, [], threading.Lock()
        self.generator = torch.Generator()

    def forward(self, ids, *, shift):
        self.calls += 1
        self.seen.append(ids)
        self.norm.bias.data.add_(random.random() + np.random.rand() + torch.rand(1, generator=self.generator))
        return {"out": self.head(nn.functional.dropout(self.normalise(self.table(ids)) + shift.mul_(2)))}


def state_of(model):
    tensors = [*model.state_dict().values(), torch.get_rng_state(), model.generator.get_state()]
    modules = [
        (one.training, len(one._forward_hooks), len(one._forward_pre_hooks)) for one in model.modules()
    ]
    plain = (model.calls, len(model.seen), random.getstate(), np.random.get_state()[1:3][0].tolist())
    return [one.tolist() for one in tensors], modules, plain, [one._version for one in model.parameters()]


@pytest.mark.parametrize("latency", [False, True])
def test_the_model_and_its_input_stay_as_they_were(latency):
    model, shift = Restless(), torch.ones(8, requires_grad=True)
    model.head.register_forward_hook(lambda *_: None)
    before = state_of(model)
    result = gl.profile(model, torch.arange(4), {"shift": shift}, latency=latency, warmup=1, repeats=2)
    assert result["norm"].calls == 1
    assert state_of(model) == before
    assert [one.grad for one in (*model.parameters(), shift)] == [None] * 6
    assert shift.tolist() == [1] * 8


def test_profiling_between_forward_and_backward_changes_no_gradient():
    model, x = mlp(), torch.randn(4, 8)
    twin = copy.deepcopy(model)
    loss = model(x).sum()
    gl.profile(model, x)
    loss.backward()
    twin(x).sum().backward()
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True)
    )


@pytest.mark.parametrize("how", ["wrapper", "in place", "child", "forward", "function"])
def test_a_compiled_model_is_counted_and_stays_compiled(how):
    backend, graphs, runs = counting_backend()
    model, x, options = mlp(), torch.randn(4, 8), {"backend": backend, "fullgraph": True}
    if how == "wrapper":
        model = torch.compile(model, **options)
    elif how == "in place":
        model[0] = type("Own", (nn.Linear,), {"forward": lambda self, x: x @ self.weight.T + self.bias})(
            8, 16
        )
        model[0].compile(**options)
    elif how == "child":
        model[0] = torch.compile(model[0], **options)
    elif how == "forward":
        model[0].forward = torch.compile(model[0].forward, **options)
    else:
        activation = torch.compile(lambda x: x.relu(), **options)
        model[1] = type("Own", (nn.Module,), {"forward": lambda self, x: activation(x)})()
    model(x)
    result = gl.profile(model, x)
    model(x)
    assert (len(graphs), len(runs)) == (1, 2)
    assert (result.macs, result["0"].macs, result.tips) == (4 * 448, 4 * 128, ())
    assert all(one.grad is None for one in model.parameters())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_a_scripted_model_is_counted_as_a_whole():
    model = torch.jit.script(mlp())
    result = gl.profile(model, torch.randn(4, 8))
    assert (result.macs, result.training_macs) == (4 * 448, 4 * (3 * 448 - 128))
    assert all(one.grad is None for one in model.parameters())


def test_a_wrong_shape_names_the_input_and_the_layer():
    with pytest.raises(
        ProfileError, match=r"input \(4x9 float32 on cpu\), in layer 0.0 \(Linear\), which got 4x9"
    ):
        gl.profile(nn.Sequential(mlp()), torch.randn(4, 9))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (len, {}, "needs a torch.nn.Module"),
        (nn.LazyLinear(3), {}, "weight is lazy"),
        (nn.Linear(8, 3, device="meta"), {"latency": True}, "cannot be timed"),
        (nn.Linear(8, 3), {"repeats": 0}, "repeats must be"),
        (nn.Linear(8, 3), {"kwargs": torch.ones(1)}, "kwargs must be a dict"),
        (nn.Linear(8, 3), {"optimizer": "adam"}, "optimizer must be"),
        (nn.Linear(8, 3), {"loader": [1]}, "fewer than two batches"),
    ],
)
def test_bad_requests(model, options, message):
    with pytest.raises((TypeError, ProfileError), match=message):
        gl.profile(model, torch.randn(2, 8), **options)


def test_a_failed_backward_leaves_training_figures_absent():
    class Broken(nn.Linear):
        def forward(self, x):
            return torch.special.zeta(super().forward(x), 2)

    result = gl.profile(Broken(8, 2), torch.randn(2, 8))
    assert (result.macs, result.training_flops, result.layers[0].training_bytes, result.tips) == (
        32,
        None,
        None,
        (),
    )
    assert "backward failed" in result.summary()
