"""Four of sixteen hidden units are planted dead, and the layer that they feed must read a quarter."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.training import serve, watch
from tests.support.web import scrape


class Pair(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


class SharedRelu(Pair):
    def forward(self, x):
        return self.activation(super().forward(x))


class SwiGlu(Pair):
    def __init__(self):
        super().__init__(F.silu)
        self.value = nn.Linear(8, 16)

    def forward(self, x):
        return self.down(self.activation(self.up(x)) * self.value(x))


def convolutions():
    model = Pair(nn.ReLU())
    model.up, model.down = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 3, padding=1)
    return model.to(memory_format=torch.channels_last)


CASES = {
    "relu": (lambda: Pair(nn.ReLU()), (64, 8)),
    "in_place": (lambda: Pair(nn.ReLU(inplace=True)), (16, 4, 8)),
    "functional": (lambda: Pair(F.relu), (64, 8)),
    "shared": (lambda: SharedRelu(nn.ReLU()), (64, 8)),
    "gelu": (lambda: Pair(nn.GELU()), (64, 8)),
    "swiglu": (SwiGlu, (64, 8)),
    "convolution": (convolutions, (4, 8, 5, 5)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (4, 16, 8)),
    "batch_of_4": (lambda: Pair(F.relu), (4, 8)),
}


def run(model, monitor, shape, steps=70):
    for _ in range(steps):
        loss = (model(torch.randn(shape)) - 1).square().mean()
        loss.backward()
        model.zero_grad()
        monitor.log(loss, samples=shape[0])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dead", [0, 4])
@pytest.mark.parametrize("case", CASES)
def test_planted_share(case, dead, compiled):
    torch.manual_seed(0)
    torch._dynamo.reset()
    make, shape = CASES[case]
    model = make()
    feeding, fed = ("linear1", "linear2") if case == "encoder" else ("up", "down")
    with torch.no_grad():
        model.get_submodule(feeding).bias[:dead] = -14
    if compiled:
        model = torch.compile(model, backend="aot_eager")
    with watch(model) as monitor:
        run(model, monitor, shape)
    assert monitor.get_stats()["dead_units"][fed] == dead / 16


def test_absent_until_256_rows_were_seen():
    model = Pair(nn.ReLU())
    with watch(model) as monitor:
        run(model, monitor, (4, 8), steps=63)
        assert monitor.get_stats()["dead_units"] == {}
        run(model, monitor, (4, 8), steps=1)
        assert list(monitor.get_stats()["dead_units"]) == ["down"]


def test_sparsity_has_its_own_name():
    model = Pair(nn.ReLU())
    x = torch.randn(512, 8)
    with serve(model) as monitor:
        model(x).sum().backward()
        monitor.log(1.0)
        metrics = scrape(monitor.url)
    zeros = (model.up(x) <= 0).double().mean().item()
    assert metrics.value("gradlens_layer_sparsity_ratio", layer="down") == pytest.approx(zeros)
    assert metrics.value("gradlens_layer_dead_units_ratio", layer="down") == 0


def test_nan_is_not_death():
    model = Pair(nn.ReLU())
    with watch(model) as monitor:
        model(torch.full((512, 8), torch.nan)).sum().backward()
        monitor.log(1.0)
    assert monitor.get_stats()["dead_units"] == {}
