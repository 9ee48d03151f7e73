"""Each tip where it applies, and nowhere else."""

import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradlens_otel as gl
from tests.support.training import mlp


def tips(model, shape, **options):
    return {tip.kind: tip for tip in gl.profile(model, torch.randn(shape), **options).tips}


def test_a_sound_model_gets_none():
    assert tips(mlp(), (4, 8)) == {}
    assert tips(mlp().bfloat16().to("meta"), (4, 8), gpu=False) == {}


def test_tensor_core_sizes_matter_on_a_gpu_only():
    model = nn.Sequential(nn.Linear(3, 64), nn.Linear(64, 50257))
    tip = tips(model, (2, 3), gpu=True)["tensor_cores"]
    assert tip.layers == ("1",)
    assert "out_features from 50257 to 50264" in str(tip)
    assert tips(model, (2, 3)) == {}


def test_precision():
    assert tips(mlp(), (4, 8), gpu=True).keys() == {"mixed_precision", "tf32"}
    assert tips(nn.Conv1d(8, 8, 1), (4, 8, 2), gpu=True).keys() == {"mixed_precision"}
    with torch.autocast("cpu"):
        assert tips(mlp(), (4, 8), gpu=True) == {}
    torch.set_float32_matmul_precision("high")
    try:
        assert tips(mlp(), (4, 8), gpu=True).keys() == {"mixed_precision"}
    finally:
        torch.set_float32_matmul_precision("highest")


def test_an_unfused_optimizer():
    model = mlp()
    assert tips(model, (4, 8), optimizer=torch.optim.AdamW(model.parameters())).keys() == {"fused_optimizer"}
    assert tips(model, (4, 8), optimizer=torch.optim.AdamW(model.parameters(), fused=True)) == {}
    assert tips(model, (4, 8), optimizer=torch.optim.LBFGS(model.parameters())) == {}


class Skip(nn.Sequential):
    def forward(self, x):
        y = self[0](x)
        return self[1](y) + y


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, affine=False)),
        nn.Sequential(nn.Conv1d(4, 4, 1), nn.InstanceNorm1d(4)),
        nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4)),
        nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)).eval(),
        nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU(inplace=True), nn.BatchNorm1d(4)),
        nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(4)),
        nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)),
        Skip(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)),
    ],
)
def test_a_bias_is_called_useless_just_when_changing_it_changes_nothing(model):
    x = torch.randn(5, 4, 6)
    with torch.no_grad():
        before = model(x)
        model[0].bias += torch.randn_like(model[0].bias)
        useless = torch.allclose(before, model(x), atol=1e-3)
    assert ("bias_before_norm" in tips(model, x.shape)) == useless


def test_unused_parameters_and_depthwise_convolutions():
    model = nn.Sequential(nn.Conv1d(4, 4, 3, groups=4), nn.Conv1d(4, 4, 3, groups=2))
    model[1].spare, model[1].frozen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1), False)
    found = tips(model, (2, 4, 9))
    assert {kind: tip.layers for kind, tip in found.items()} == {
        "depthwise": ("0",),
        "no_gradient": ("1.spare",),
    }


def test_a_slow_loader():
    slow = DataLoader(range(9), collate_fn=lambda _: time.sleep(0.05))
    assert "num_workers" in tips(mlp(), (4, 8), loader=slow, repeats=3)["data_loader"].message
    assert tips(mlp(), (4, 8), loader=range(100)) == {}
