"""The accelerator path, on a fake device; and on a GPU, if there is one."""

import time

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from gradlens_otel.collectors.signals import chunked, statistics
from gradlens_otel.torch_access import copier
from tests.support.device import Operations, fake_device, needs_gpu
from tests.support.training import assert_norms, float64_norms, loss_of, mlp, python, serve, train, watch
from tests.support.web import scrape


@pytest.fixture
def device(monkeypatch):
    return fake_device(monkeypatch)


def scaled_steps(model, monitor, device="cpu", steps=12):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=64, growth_interval=10**6)
    for _ in range(steps):
        loss = loss_of(model)
        scaler.scale(loss).backward()
        gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        monitor.log(loss, {"twice": 2 * loss}, tokens=torch.full((), 7))
    return gradients, loss


def check_figures(monitor, gradients, loss):
    assert_norms(
        monitor, {name: gradient.double().norm().item() / 64 for name, gradient in gradients.items()}
    )
    metrics = scrape(monitor.url)
    assert metrics.value("gradlens_loss") == loss.item()
    assert metrics.value("gradlens_tokens_total") == 7 * 12
    for figure in ("activation_rms", "update_ratio", "dead_units_ratio"):
        assert metrics.find(f"gradlens_layer_{figure}")
    assert set(metrics.by("component", "gradlens_errors_total").values()) == {0}
    return metrics


def errors(monitor):
    return {
        name for name, count in scrape(monitor.url).by("component", "gradlens_errors_total").items() if count
    }


def test_nothing_waits_for_the_device(device):
    model = mlp()
    with serve(model) as monitor:
        check_figures(monitor, *scaled_steps(model, monitor))
    assert device.waits == []


def test_the_spy_sees_the_host_paths_reads(device, monkeypatch):
    monkeypatch.setattr(copier, "on_host", lambda tensor: True)
    model = mlp()
    with watch(model) as monitor:
        scaled_steps(model, monitor, steps=1)
    assert "item" in device.waits


def test_a_step_is_held_back_until_its_copies_arrive(device):
    model, device.lagging = mlp(), True
    with serve(model) as monitor:
        loss_of(model).backward()
        monitor.log(torch.tensor(1.0))
        assert scrape(monitor.url).value("gradlens_step") is None
        device.catch_up()
        assert_norms(monitor, float64_norms(model))


def spoil_a_weight(model, monitor, catch_up):
    train(model, monitor, 5)
    model[2].weight.data[0, 0] = torch.nan
    train(model, monitor, 3)
    catch_up()
    monitor.get_stats()
    assert model[0].weight.isnan().any()  # the update has spread it
    assert [(one.kind, one.severity, one.step, one.layer) for one in monitor.incidents()] == [
        ("nonfinite", "critical", 6, "2")
    ]


def test_a_nan_weight_is_named_on_a_step_that_is_not_sampled(device):
    model, device.lagging = mlp(), True
    with watch(model, activations_every=1000) as monitor:
        spoil_a_weight(model, monitor, device.catch_up)
    assert device.waits == []


def test_an_ordinary_step_reads_the_gradients_in_one_call(device):
    model = mlp()
    with watch(model, activations_every=1000) as monitor:
        train(model, monitor, 3)
        with Operations() as operations:
            train(model, monitor, 1)
    assert operations.names.count("_foreach_norm") == 1
    assert (
        operations.names.count("copy_") == 4
    )  # those norms, the direction, and the loss at backward and at log()


def shrink_a_layer(model, monitor):
    train(model, monitor, 2)
    model[2].weight.data, model[2].bias.data = (
        model[2].weight.data[:3].clone(),
        model[2].bias.data[:3].clone(),
    )
    model[4].weight.data = model[4].weight.data[:, :3].clone()
    loss_of(model).backward()
    monitor.log(1.0)
    assert_norms(monitor, float64_norms(model))


def test_no_place_of_a_shrunk_gradient_is_read(device):
    model = mlp()
    with watch(model) as monitor:
        shrink_a_layer(model, monitor)
    assert device.faults == []


class Descent(torch.optim.Optimizer):
    """Its rate is a tensor, as that of a captured optimizer is."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad * self.param_groups[0]["lr"])


@pytest.mark.parametrize("first_captured", range(4), ids=["forward", "backward", "step", "log"])
@pytest.mark.parametrize("every", [1, 1000])
def test_a_capture_holds_nothing_of_ours(first_captured, every, device):
    model, losses = mlp(), []
    optimizer = Descent(model.parameters(), {"lr": torch.tensor(0.125)})
    scaler = torch.amp.GradScaler("cpu", init_scale=1)
    with serve(model, activations_every=every, deep="*", scaler=scaler) as monitor:
        parts = [
            lambda: losses.append(scaler.scale(loss_of(model))),
            lambda: losses[-1].backward(),
            optimizer.step,
            lambda: (monitor.log(losses[-1], {"again": losses[-1]}), monitor.checkpoint("last.pt")),
        ]

        def run(some):
            for part in some:
                part()

        run(parts * 2 + parts[:first_captured])
        with device.capture() as ours:
            run(parts[first_captured:])
        assert ours == []
        assert monitor.get_stats()["loss"] is None
        if first_captured < 3:  # a scheduler may change what the replays use
            assert not scrape(monitor.url).find("gradlens_learning_rate")
        model.zero_grad()
        run(parts)
        assert_norms(monitor, float64_norms(model))
        assert scrape(monitor.url).value("gradlens_learning_rate") == 0.125
        assert errors(monitor) == {"throughput"}  # which counts the values that log() ignored


def large_activations(layout):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 1), nn.Tanh(), nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 1, 1)
    return nn.Sequential(*layers).to(memory_format=layout), torch.randn(1, 1, 64, 64).to(memory_format=layout)


def sampled_figures(model, x):
    with serve(model, deep="*") as monitor:
        monitor.explain("2")
        model.zero_grad()
        model(x).mean().backward()
        monitor.log(1.0)
        assert not errors(monitor)
        metrics, deep = scrape(monitor.url), monitor.get_stats()["statistics"]
    names = ("activation_rms", "activation_max", "saturation_ratio", "sparsity_ratio")
    found = {name: metrics.by("layer", f"gradlens_layer_{name}") for name in names} | deep
    assert all(found.values())
    found["rates"] = {"2": gl.audit_dead_units(model, [x])["4"].firing_rates.sum()}
    return {(name, layer): value for name, layers in found.items() for layer, value in layers.items()}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_sampled_step_needs_no_room_of_an_activations_size(layout, monkeypatch):
    model, x = large_activations(layout)
    monkeypatch.setattr(statistics, "MOST_SORTED", 1000)
    expected = sampled_figures(model, x)
    fake_device(monkeypatch)
    monkeypatch.setattr(chunked, "PIECE", 1000)
    with Operations() as operations:
        assert sampled_figures(model, x) == pytest.approx(expected, rel=1e-4, abs=1e-7)
    assert 0 < operations.most_bytes < 16 * 64 * 64  # a byte for each element


def memory_of(monitor):
    """It is read a few times a second."""
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        if found := scrape(monitor.url).by("device", "gradlens_gpu_memory_allocated_bytes"):
            return found
        time.sleep(0.02)
    return {}


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_gpu_is_known_even_if_the_parameters_are_offloaded(offloaded, device, monkeypatch):
    model, device.allocated = mlp(), 4096
    if offloaded:
        monkeypatch.setattr(copier, "gpus_of", lambda some: frozenset(0 for one in some if not one.is_leaf))
    with serve(model) as monitor:
        train(model, monitor, 1)
        assert memory_of(monitor) == {"0": 4096}


@needs_gpu
def test_on_a_gpu_memory_is_known_where_gradients_are_not():
    model = mlp().cuda()
    with torch.device("cuda"), serve(model) as monitor:
        train(model, monitor, 1)
        assert memory_of(monitor)["0"] > 0


@needs_gpu
def test_on_a_gpu_a_nan_weight_is_named():
    model = mlp().cuda()
    with torch.device("cuda"), watch(model, activations_every=1000) as monitor:
        spoil_a_weight(model, monitor, torch.cuda.synchronize)


@needs_gpu
def test_on_a_gpu_a_layer_may_shrink():
    model = mlp().cuda()
    with torch.device("cuda"), watch(model) as monitor:
        shrink_a_layer(model, monitor)


@needs_gpu
def test_on_a_gpu_a_step_is_captured_and_its_replays_spoil_no_figure():
    model, graph, side = mlp().cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01, device="cuda"), capturable=True)
    x = torch.randn(32, 8, device="cuda")

    def step():
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        monitor.log(loss)
        return loss.detach()

    with watch(model, activations_every=1, deep="*") as monitor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
                optimizer.zero_grad()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            loss = step()
        for _ in range(20):
            graph.replay()
            monitor.read_gradients()
            monitor.log(loss)
            expected = loss.clone()
            graph.replay()  # a captured copy would now write over the loss
            assert monitor.get_stats()["loss"] == expected.item()


@needs_gpu
@pytest.mark.parametrize("deep", [None, "*"])
def test_on_a_gpu_a_sampled_step_needs_little_room(deep):
    model = nn.Sequential(nn.Linear(8, 8192), nn.Tanh(), nn.ReLU(), nn.Linear(8192, 1)).cuda().bfloat16()
    x, peaks = torch.randn(8192, 8, device="cuda", dtype=torch.bfloat16), []
    for enabled in (False, False, True):  # the first sets up cuBLAS
        torch.cuda.reset_peak_memory_stats()
        with watch(model, enabled=enabled, deep=deep) as monitor:
            model(x).mean().backward()
            monitor.log(1.0)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] - peaks[1] < 64 << 20


@needs_gpu
def test_on_a_gpu_nothing_synchronises():
    with torch.device("cuda"):
        model = mlp()
        with serve(model) as monitor:
            torch.cuda.set_sync_debug_mode("error")
            try:
                result = scaled_steps(model, monitor, "cuda")
            finally:
                torch.cuda.set_sync_debug_mode("default")
            time.sleep(1)  # memory is read a few times a second
            metrics = check_figures(monitor, *result)
    assert metrics.value("gradlens_gpu_memory_peak_bytes") > 0
    assert metrics.value("gradlens_gpu_out_of_memory_total") == 0


@needs_gpu
def test_on_a_gpu_the_trainers_peak_is_not_reset():
    with torch.device("cuda"):
        torch.empty(1 << 26)
        peak, model = torch.cuda.max_memory_allocated(), mlp()
        with watch(model) as monitor:
            scaled_steps(model, monitor, "cuda")
    assert torch.cuda.max_memory_allocated() >= peak


def test_cuda_is_never_initialised():
    result = python("""
        import torch
        from tests.support.training import mlp, serve, train
        from tests.support.web import scrape
        calls = []
        torch.cuda._lazy_init = lambda: calls.append(1)
        model = mlp()
        with serve(model) as monitor:
            train(model, monitor, 3)
            print(len(scrape(monitor.url).find("gradlens_gpu_memory_allocated_bytes")), calls)
    """)
    assert result.stdout.split() == ["0", "[]"], result.stderr
