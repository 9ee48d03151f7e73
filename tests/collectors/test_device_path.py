"""The accelerator path, run on the CPU with every synchronising call forbidden; and on a GPU, if there is one."""

import contextlib
import sys
import time

import pytest
import torch

from gradlens_otel.collectors import courier
from tests.support.training import assert_norms, float64_norms, loss_of, mlp, python, serve, watch
from tests.support.web import scrape

SYNCHRONISING = ("item", "tolist", "cpu", "nonzero", "masked_select", "__bool__", "__float__", "__int__")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@contextlib.contextmanager
def as_if_on_a_device(monkeypatch):
    """Gives the list of calls by the monitor that would have waited for a device."""
    waits = []

    def spy(name):
        real = getattr(torch.Tensor, name)

        def call(tensor, *args, **kwargs):
            blocking = name != "copy_" or not kwargs.get("non_blocking")
            if blocking and sys._getframe(1).f_globals["__name__"].startswith("gradlens_otel"):
                waits.append(name)
            return real(tensor, *args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(courier, "on_host", lambda tensor: False)
        for name in (*SYNCHRONISING, "copy_"):
            patch.setattr(torch.Tensor, name, spy(name))
        yield waits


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


def test_nothing_waits_for_the_device(monkeypatch):
    model = mlp()
    with as_if_on_a_device(monkeypatch) as waits, serve(model) as monitor:
        check_figures(monitor, *scaled_steps(model, monitor))
    assert waits == []


def test_the_spy_sees_the_host_paths_reads(monkeypatch):
    model = mlp()
    with as_if_on_a_device(monkeypatch) as waits, watch(model) as monitor:
        courier.on_host = lambda tensor: True  # undone with the rest
        scaled_steps(model, monitor, steps=1)
    assert "item" in waits


def test_a_step_is_held_back_until_its_copies_arrive(monkeypatch):
    model, copies, copy = mlp(), [], torch.Tensor.copy_
    monkeypatch.setattr(courier, "on_host", lambda tensor: False)
    with serve(model) as monitor:
        monkeypatch.setattr(
            torch.Tensor, "copy_", lambda to, source, **_: copies.append((to, source.clone()))
        )
        loss_of(model).backward()
        monitor.log(torch.tensor(1.0))
        assert scrape(monitor.url).value("gradlens_step") is None
        for to, source in copies:
            copy(to, source)
        assert_norms(monitor, float64_norms(model))


def test_nan_on_a_device_still_pages(monkeypatch):
    model = mlp()
    with as_if_on_a_device(monkeypatch) as waits, watch(model) as monitor:
        model[2].weight.data[0, 0] = torch.nan
        for _ in range(3):
            loss_of(model).backward()
            monitor.log(torch.tensor(torch.nan))
    assert [(one.kind, one.severity, one.layer) for one in monitor.incidents()] == [
        ("nonfinite", "critical", "2")
    ]
    assert waits == []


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
