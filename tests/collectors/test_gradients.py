"""Gradient norms against float64, with loops as people write them."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from tests.support.training import assert_norms, float64_norms, loss_of, mlp, serve, train, watch
from tests.support.web import scrape


class Blocks(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.gain = nn.Parameter(torch.ones(8))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))

    def forward(self, x):
        x = x * self.gain
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize(
    ("micro_batches", "clip", "scaling", "reentrant", "autocast"),
    list(
        itertools.product(
            (1, 3),
            (False, True),
            (None, "plain", "fused"),
            (None, True, False),
            (None, torch.bfloat16, torch.half),
        )
    ),
)
def test_any_mix(micro_batches, clip, scaling, reentrant, autocast):
    torch.manual_seed(0)
    model = Blocks(reentrant)
    optimizer = torch.optim.AdamW(model.parameters(), fused=scaling == "fused")
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2, enabled=bool(scaling))
    with watch(model) as monitor:
        for _ in range(4):
            for _ in range(micro_batches):
                with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                    loss = loss_of(model)
                scaler.scale(loss).backward()
            expected = float64_norms(model, scaler.get_scale())
            if clip:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.log(loss)
            assert_norms(monitor, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_skips_are_only_skips(fused):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    skips = 0
    with serve(model) as monitor:
        for _ in range(20):
            with torch.autocast("cpu", torch.half):
                loss = loss_of(model)
            scaler.scale(loss).backward()
            scale = scaler.get_scale()
            expected = float64_norms(model, scale)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.log(loss)
            if scaler.get_scale() < scale:
                skips += 1
                assert monitor.get_stats()["global_grad_norm"] is None
                assert monitor.get_stats()["nan_alert"] is None
            else:
                assert_norms(monitor, expected)
        metrics = scrape(monitor.url)
    assert 0 < skips < 20
    assert metrics.value("gradlens_skipped_steps_total") == skips
    assert set(metrics.by("source", "gradlens_nonfinite_steps_total").values()) == {0}
    assert metrics.value("gradlens_loss_scale") == scale
    assert monitor.incidents() == []


def step_and_check(model, monitor, loss, optimizer=None):
    loss.backward()
    expected = float64_norms(model)
    if optimizer:
        optimizer.step()
    model.zero_grad()
    monitor.log(loss)
    assert_norms(monitor, expected)
    return expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.double])
def test_weights_of_any_precision(dtype):
    model = mlp().to(dtype)
    with watch(model) as monitor:
        step_and_check(model, monitor, loss_of(model, dtype=dtype))


@pytest.mark.parametrize(
    ("dtype", "size", "magnitude"),
    [
        (torch.float32, 20_000_001, 1.0),
        (torch.bfloat16, 3_000_001, 1.0),
        (torch.half, 100_000, 6000.0),
        (torch.float32, 5000, 1e25),
        (torch.float32, 5000, 1e-25),
        (torch.float32, 50, 1e25),
    ],
)
def test_extreme_sizes_and_magnitudes(dtype, size, magnitude):
    model = nn.ParameterList([torch.zeros(size, dtype=dtype)])
    with watch(model) as monitor:
        step_and_check(model, monitor, (model[0] * (torch.rand(size) * magnitude).to(dtype)).sum())


def test_channels_last():
    model = nn.Sequential(nn.Conv2d(32, 33, 3), nn.Conv2d(33, 4, 3)).to(memory_format=torch.channels_last)
    with watch(model) as monitor:
        step_and_check(model, monitor, model(torch.randn(2, 32, 8, 8)).square().mean())


@pytest.mark.parametrize("when", ["before", "after", "after_running", "in_place", "whole_step"])
def test_compiled(when):
    torch._dynamo.reset()
    model, options = Blocks(), {"backend": "aot_eager", "fullgraph": True}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = torch.compile(model, **options) if when in ("before", "after_running") else model
    if when == "after_running":
        loss_of(forward)
    with watch(forward) as monitor:
        if when == "after":
            forward = torch.compile(model, **options)
        elif when == "in_place":
            model.compile(**options)

        def backward():
            loss = loss_of(forward)
            loss.backward()
            return loss

        for _ in range(3):
            loss = torch.compile(backward, backend="aot_eager")() if when == "whole_step" else backward()
            expected = float64_norms(model)
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss)
            assert_norms(monitor, expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_scripted():
    model = torch.jit.script(mlp())
    with watch(model) as monitor:
        for _ in range(3):
            step_and_check(model, monitor, loss_of(model))


def test_a_gans_generator_step_does_not_pollute_the_discriminators_gradient():
    generator, discriminator = nn.Linear(2, 8), mlp()
    models = nn.ModuleDict({"g": generator, "d": discriminator})
    optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in models.items()}
    with watch(dict(models)) as monitor:
        for _ in range(3):
            models.zero_grad()
            discriminator(generator(torch.randn(4, 2)).detach()).mean().backward()
            expected = float64_norms(models)
            optimizers["d"].step()
            loss = 100 * discriminator(generator(torch.randn(4, 2))).mean()
            loss.backward()
            expected = float64_norms(models) | expected
            optimizers["g"].step()
            monitor.log(loss)
            assert_norms(monitor, expected)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.SGD])
def test_closure(kind):
    model, seen = mlp(), []
    optimizer = kind(model.parameters(), lr=0.01)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        seen.append(float64_norms(model))
        return loss

    with watch(model) as monitor:
        for _ in range(2):
            monitor.log(optimizer.step(closure))
            assert_norms(monitor, seen[-1])


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
    model[1].weight = model[0].weight
    with watch(model) as monitor:
        assert list(step_and_check(model, monitor, model(torch.arange(10)).square().mean())) == ["0.weight"]


def test_sparse_gradients_are_coalesced():
    model = nn.Sequential(nn.Embedding(10, 8, sparse=True), nn.Linear(8, 1))
    with watch(model) as monitor:
        for tokens in ([1, 1, 1, 1, 2], [3, 3]):
            step_and_check(model, monitor, model(torch.tensor(tokens)).sum())


def test_lazy_parameters():
    model = nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(1))
    with watch(model) as monitor:
        for _ in range(2):
            step_and_check(model, monitor, loss_of(model))


def test_exact_from_the_step_that_unfreezes():
    model = mlp().requires_grad_(False)
    with watch(model) as monitor:
        assert not any(parameter.requires_grad for parameter in model.parameters())
        for count, layer in enumerate((4, 0, 2), 1):
            model[layer].requires_grad_(True)
            assert len(step_and_check(model, monitor, loss_of(model))) == 2 * count


def test_parameters_that_are_replaced_or_added():
    model = mlp()
    with watch(model) as monitor:
        step_and_check(model, monitor, loss_of(model))
        model.append(nn.Linear(4, 4))
        for _ in range(3):
            assert "5.bias" in step_and_check(model, monitor, loss_of(model))
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        train(model, monitor, 1)
        step_and_check(model, monitor, loss_of(model))


def test_gradient_penalty_and_later_autograd_grad():
    model = mlp()
    with watch(model) as monitor:
        x = torch.randn(4, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        loss = loss_of(model) + slope.square().sum()
        loss.backward()
        expected = float64_norms(model)
        torch.autograd.grad(1000 * loss_of(model), list(model.parameters()))
        monitor.log(loss)
        assert_norms(monitor, expected)


def test_a_backward_that_raises_leaves_the_next_one_readable():
    model = mlp()
    with watch(model) as monitor:
        handle = model[0].weight.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss_of(model).backward()
        handle.remove()
        step_and_check(model, monitor, loss_of(model))


def test_read_gradients_after_rescaling_by_hand():
    model = mlp()
    with watch(model) as monitor:
        (1000 * loss_of(model)).backward()
        for parameter in model.parameters():
            parameter.grad /= 1000
        monitor.read_gradients()
        expected = float64_norms(model)
        clip_grad_norm_(model.parameters(), 1e-3)
        monitor.log(0.0)
        assert_norms(monitor, expected)


def test_a_spike_between_two_logs_is_not_lost():
    model, norms = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with serve(model) as monitor:
        for factor in (1, 1000, 1, 1):
            (factor * loss_of(model)).backward()
            norms.append(math.hypot(*float64_norms(model).values()))
            optimizer.step()
            optimizer.zero_grad()
        monitor.log(1.0)
        metrics = scrape(monitor.url)
    assert metrics.value("gradlens_gradient_norm") == pytest.approx(norms[-1], rel=1e-5)
    assert metrics.value("gradlens_gradient_norm_max") == pytest.approx(norms[1], rel=1e-5)
    assert metrics.value("gradlens_steps_total") == 1


def test_layers_on_the_endpoint():
    model = Blocks()
    with serve(model) as monitor:
        norms = step_and_check(model, monitor, loss_of(model))
        layers = scrape(monitor.url).by("layer", "gradlens_layer_gradient_norm")
    names = [f"blocks.{index}.0" for index in range(3)]
    expected = {name: math.hypot(norms[f"{name}.weight"], norms[f"{name}.bias"]) for name in names}
    assert layers == pytest.approx(expected | {"(root)": norms["gain"]}, rel=1e-5)


def test_an_optimizer_inside_backward_gives_no_figure_and_one_warning(caplog):
    model = mlp()
    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters()}

    def apply(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(apply)
    with serve(model) as monitor:
        for _ in range(3):
            loss_of(model).backward()
            monitor.log(1.0)
        metrics = scrape(monitor.url)
    assert monitor.get_stats()["global_grad_norm"] is None
    assert not metrics.find("gradlens_gradient_norm")
    assert metrics.by("reason", "gradlens_collector_up", collector="gradients") == {
        "optimizer_in_backward": 0
    }
    assert len(caplog.records) == 1
    assert "inside backward" in caplog.text


def test_a_step_without_backward_has_no_gradient():
    model = mlp()
    with serve(model) as monitor:
        train(model, monitor, 1)
        monitor.log(1.0)
        metrics = scrape(monitor.url)
    assert monitor.get_stats()["grad_norm"] == {}
    assert not metrics.find("gradlens_gradient_norm") + metrics.find("gradlens_layer_gradient_norm")
