"""Activations, weights and updates, against the tensors themselves."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from gradlens_otel.collectors.signals.schedule import Schedule
from tests.support.training import loss_of, mlp, python, serve, train
from tests.support.web import scrape


def test_activations_and_saturation():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Sigmoid())
    model[2].weight.data *= 10
    x = 5 * torch.randn(64, 8)
    with serve(model) as monitor:
        model(x).sum().backward()
        with torch.no_grad():
            model(100 * x)  # an evaluation, which must not count
        monitor.log(1.0)
        metrics = scrape(monitor.url)
    outputs = {str(index): model[: index + 1](x).detach().double() for index in range(4)}
    for layer in "02":
        rms, largest = outputs[layer].square().mean().sqrt().item(), outputs[layer].abs().max().item()
        assert metrics.value("gradlens_layer_activation_rms", layer=layer) == pytest.approx(rms, rel=1e-5)
        assert metrics.value("gradlens_layer_activation_max", layer=layer) == pytest.approx(largest)
    saturated = {"1": outputs["1"].abs() > 0.99, "3": (outputs["3"] < 0.005) | (outputs["3"] > 0.995)}
    expected = {layer: mask.double().mean().item() for layer, mask in saturated.items()}
    assert min(expected.values()) > 0.1
    assert metrics.by("layer", "gradlens_layer_saturation_ratio") == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("width", [16, 3000], ids=["copied_whole", "sampled"])
def test_weight_norm_and_update_ratio(width):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4)
    )
    before = copy.deepcopy(model)
    with serve(model) as monitor:
        train(model, monitor, 1, torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.01))
        metrics = scrape(monitor.url)
    for layer in "024":
        old, new = (
            parameters_to_vector(m.get_submodule(layer).parameters()).double() for m in (before, model)
        )
        norm, ratio = old.norm().item(), ((new - old).norm() / old.norm()).item()
        assert metrics.value("gradlens_layer_weight_norm", layer=layer) == pytest.approx(norm, rel=1e-5)
        assert metrics.value("gradlens_layer_update_ratio", layer=layer) == pytest.approx(ratio, rel=0.1)


def test_extra_memory_is_under_a_hundredth_of_the_model_plus_50_mb():
    script = """
        import resource, sys, torch
        from tests.support.training import watch
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(12)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        monitor = watch(model, enabled={})
        for _ in range(3):
            model(torch.randn(2, 2048)).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            monitor.log(1.0)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    """
    bare, watched = (
        int(python(script.format(on), MALLOC_MMAP_THRESHOLD_="65536").stdout) for on in (False, True)
    )
    assert watched - bare < 0.01 * 12 * 2048 * 2048 * 4 + 50e6


def test_compiled_activations_are_absent_with_the_reason():
    torch._dynamo.reset()
    model = torch.compile(mlp(), backend="aot_eager")
    with serve(model) as monitor:
        train(model, monitor, 2)
        metrics = scrape(monitor.url)
    assert not metrics.find("gradlens_layer_activation_rms")
    assert metrics.by("reason", "gradlens_collector_up", collector="activations") == {"compiled": 0}
    assert set(metrics.by("layer", "gradlens_layer_update_ratio")) == {"0", "2", "4"}


def test_activations_every_sets_the_pace():
    model = mlp()
    with serve(model, activations_every=3) as monitor:
        for _ in range(9):
            loss_of(model).backward()
            monitor.log(1.0)
    zeros = [str(entry) for entry in monitor.get_history()["dead_neuron_pct"]]
    assert [zeros.index(entry) for entry in zeros] == [0, 0, 0, 3, 3, 3, 6, 6, 6]


@pytest.mark.parametrize(("cost", "gap"), [(0.0, 1), (0.1, 50), (100.0, 200)])
def test_the_budget_sets_the_pace(cost, gap):
    schedule, spent, rounds = Schedule(None), 0.0, []
    for step in range(2000):
        if schedule.is_due(1.0, spent, on_device=False):
            rounds.append(step)
            spent += cost
    assert rounds[-1] - rounds[-2] == pytest.approx(gap, abs=1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_large_images(layout):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 2, 1))
    x = torch.randn(8, 3, 32, 32).to(memory_format=layout)
    with serve(model) as monitor:
        model(x).sum().backward()
        monitor.log(1.0)
        metrics = scrape(monitor.url)
    output = model[0](x).detach().double()
    rms, zeros = output.square().mean().sqrt().item(), (output <= 0).double().mean().item()
    assert metrics.value("gradlens_layer_activation_rms", layer="0") == pytest.approx(rms, rel=1e-5)
    assert metrics.by("layer", "gradlens_layer_sparsity_ratio") == pytest.approx({"2": zeros})
