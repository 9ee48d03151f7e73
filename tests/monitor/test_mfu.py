"""Model FLOP/s and MFU, from a real endpoint. GPUs and NVML are mocks."""

import itertools
import sys
import threading
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlens_otel as gl
from gradlens_otel import catalog
from gradlens_otel.collectors.signals import flops
from gradlens_otel.collectors.system import nvml
from gradlens_otel.collectors.system.peaks import peak_flops
from gradlens_otel.tensors import tensors_in
from tests.profiler.test_counts import CASES, Calls
from tests.support.tools import wait_for
from tests.support.training import mlp, serve
from tests.support.web import scrape

PER_ROW = 2 * (3 * 448 - 128)  # of `mlp`


def backward(model, x):
    loss = sum(one.float().sum() for one in tensors_in(model(x)))
    loss.backward()
    return loss.item()


def run(model, inputs, logged=lambda x: {}, step=backward, gpus=(), **settings):
    """Gives the scrape, and the FLOPs of all steps but the first, which has no duration."""
    with serve(model, **settings) as monitor:
        monitor._session.recorder.devices = frozenset(gpus)
        for x in inputs:
            monitor.log(step(model, x), **logged(x))
        monitor.get_stats()
        metrics = scrape(monitor.url)
    assert metrics.value(catalog.ERRORS, component="mfu") == 0
    speed = metrics.value(catalog.MODEL_FLOPS)
    return metrics, speed and pytest.approx(speed * metrics.value(f"{catalog.STEP_DURATION}_sum"))


def rows(*sizes):
    return [torch.randn(size, 8) for size in sizes]


def samples(x):
    return {"samples": len(x)}


def reason(metrics, collector="mfu"):
    [found] = metrics.by("reason", catalog.COLLECTOR_UP, collector=collector)
    return found


@pytest.mark.parametrize("case", CASES)
def test_the_automatic_count_equals_the_formula(case):
    make, shape, macs, spared = CASES[case]
    metrics, total = run(make(), [torch.randn(shape, requires_grad=spared is None)] * 3, peak_flops=1e9)
    assert total == 2 * 2 * (3 * macs - (spared or 0))
    assert metrics.value(catalog.MFU) == pytest.approx(metrics.value(catalog.MODEL_FLOPS) / 1e9)
    assert reason(metrics) == ""


@pytest.mark.parametrize("settings", [{}, {"flops_per_sample": PER_ROW}, {"flops_per_token": PER_ROW / 8}])
def test_flops_follow_the_batch(settings):
    sizes = [4, 4, 4, 4, 32, 7, 100]
    metrics, total = run(mlp(), rows(*sizes), lambda x: {"samples": len(x), "tokens": x.numel()}, **settings)
    assert total == PER_ROW * sum(sizes[1:])
    assert (metrics.value(catalog.MFU), reason(metrics)) == (None, "unknown_device")


def test_accumulation_counts_and_evaluation_and_recomputation_do_not():
    def step(model, x):
        with torch.no_grad():
            model(x)
        model(x)
        for half in x.chunk(2):
            checkpoint(model, half, use_reentrant=False).sum().backward()

    assert run(mlp(), rows(8, 8, 8), step=step)[1] == 16 * PER_ROW


def test_a_transformer_called_by_keyword_agrees_with_its_profile():
    import transformers as hf

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
    batch = dict.fromkeys(("input_ids", "labels"), torch.ones(2, 16, dtype=torch.long))
    _, total = run(model, [batch] * 2, step=lambda model, batch: model(**batch).loss.backward())
    counted = gl.profile(model, kwargs=batch).training_flops
    assert total.expected == pytest.approx(counted, rel=1e-3)  # the rotary angles have no gradient


def frozen_stem():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def inside(function):
    return lambda: Calls(function, stem=nn.Linear(8, 8), body=mlp())


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (frozen_stem, "outside_autograd"),
        (inside(lambda m, x: m.body(torch.no_grad()(m.stem)(x))), "outside_autograd"),
        (inside(lambda m, x: checkpoint(m.body, m.stem(x), use_reentrant=True)), "unknown_operation"),
        (inside(lambda m, x: m.body(torch.fft.fft(m.stem(x)).real)), "unknown_operation"),
        (lambda: torch.compile(frozen_stem(), backend="eager"), "outside_autograd"),
    ],
)
def test_what_cannot_be_counted_is_absent_until_a_profile_gives_it(make, why):
    metrics, total = run(make(), rows(4, 4, 4), samples, peak_flops=1e9)
    assert (total, metrics.value(catalog.MFU), reason(metrics)) == (None, None, why)
    profile = gl.profile(model := make(), torch.randn(2, 8))
    given = {"flops_per_sample": profile.training_flops_per_sample, "peak_flops": 1e9}
    metrics, total = run(model, rows(4, 4, 4), samples, **given)
    assert (total, reason(metrics)) == (4 * profile.training_flops, "")


def test_without_the_batchs_size_nothing_is_guessed():
    metrics, total = run(mlp(), rows(4, 4, 32))
    assert (total, reason(metrics)) == (None, "steps_vary")
    metrics, total = run(mlp(), rows(4, 4), flops_per_token=10)
    assert (total, reason(metrics)) == (None, "no_batch_size")


def test_counting_changes_no_bit_and_runs_no_code_again(monkeypatch):
    monkeypatch.setattr(flops, "FIRST_COUNTS", 99)

    def trained(**settings):
        torch.manual_seed(0)
        calls = itertools.count()
        model = Calls(
            lambda m, x: checkpoint(lambda x: m.body(x) + next(calls) * 0, x, use_reentrant=False),
            body=CASES["encoder with dropout"][0](),
        )
        with serve(model, activations_every=1, **settings) as monitor:
            for _ in range(4):
                monitor.log(backward(model, torch.randn(4, 16, 32)))
        return [one.grad.tolist() for one in model.parameters()], torch.get_rng_state().tolist(), next(calls)

    assert trained() == trained(enabled=False)


def test_a_run_that_stands_still_shows_no_speed():
    with serve(model := mlp()) as monitor:
        for x in rows(4, 4):
            monitor.log(backward(model, x))
        later = (time.monotonic() + wait for wait in (0, 90))
        found = monitor._session.worker.read(lambda: list(map(monitor._session.analysis.series, later)))
    assert [catalog.MODEL_FLOPS in series for series in found] == [True, False]


def test_settings(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="precision must be one of float32"):
        serve(mlp(), precision="half")
    (tmp_path / "settings.yaml").write_text("peak_flops: 989e12\nflops_per_step: 5\n")
    monkeypatch.setenv("GRADLENS_CONFIG", str(tmp_path / "settings.yaml"))
    metrics, total = run(mlp(), rows(4, 4, 4))
    assert (metrics.value(catalog.PEAK_FLOPS), total) == (989e12, 10)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H20", 148),
        ("NVIDIA GB200", 2500),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("Tesla T4", None),
    ],
)
def test_peaks_in_bfloat16(name, teraflops):
    assert peak_flops(name, "bfloat16") == (teraflops and teraflops * 1e12)


@pytest.fixture
def gpu(monkeypatch):
    """Torch's device 1 is an A100, and nvidia-ml-py's functions answer for it. It reports no temperature."""

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    card = SimpleNamespace(name="NVIDIA A100-SXM4-80GB", uuid="1234-abcd")
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: card}.__getitem__)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: {})
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-1234-abcd": "handle"}.__getitem__,
        "nvmlDeviceGetUtilizationRates": {"handle": pynvml.c_nvmlUtilization_t(87, 10)}.__getitem__,
        "nvmlDeviceGetPowerUsage": {"handle": 312_500}.__getitem__,
        "nvmlDeviceGetTemperature": unsupported,
    }.items():
        monkeypatch.setattr(pynvml, name, answer)


def test_the_peak_follows_the_precision(gpu):
    def peak(model, **options):
        metrics, _ = run(model, rows(4, 4), gpus=[1], **options)
        return metrics.value(catalog.PEAK_FLOPS) or reason(metrics)

    compiled = torch.compile(mlp(), backend="eager")
    assert peak(mlp()) == 19.5e12
    assert peak(mlp(), step=torch.autocast("cpu")(backward), flops_per_step=1) == 312e12
    assert peak(compiled, step=torch.autocast("cpu")(backward), flops_per_step=1) == 312e12
    assert peak(compiled, step=lambda model, x: 1.0, flops_per_step=1) == "unknown_precision"
    assert peak(compiled, flops_per_step=1, precision="tf32") == 156e12


def scraped_on_the_gpu(ready):
    with serve(mlp()) as monitor:
        monitor._session.recorder.devices = frozenset([1])
        wait_for(lambda: ready(scrape(monitor.url)))
        return scrape(monitor.url)


def test_nvml_figures_are_in_base_units(gpu):
    metrics = scraped_on_the_gpu(lambda metrics: metrics.find("gradlens_gpu_info"))
    assert metrics.by("uuid", "gradlens_gpu_info", device="1") == {"GPU-1234-abcd": 1}
    names = ("utilization_ratio", "power_watts", "temperature_celsius")
    assert [metrics.value(f"gradlens_gpu_{name}", device="1") for name in names] == [0.87, 312.5, None]
    assert metrics.value(catalog.ERRORS, component="nvml") == 0


def test_a_missing_package_is_stated(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    metrics = scraped_on_the_gpu(lambda metrics: metrics.find(catalog.COLLECTOR_UP, reason="not_installed"))
    assert (reason(metrics, "nvml"), metrics.find("gradlens_gpu_info")) == ("not_installed", [])


def test_a_hung_gpu_holds_one_thread_and_its_old_figures_go(gpu, monkeypatch):
    calls, free = [], threading.Event()
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetPowerUsage", lambda _: calls.append(1) or len(calls) == 1 or free.wait(60)
    )
    monkeypatch.setattr(nvml, "INTERVAL", 0)
    monkeypatch.setattr(nvml, "OLDEST", 1)
    try:
        scraped_on_the_gpu(lambda metrics: len(calls) > 1 and not metrics.find("gradlens_gpu_info"))
        assert len(calls) == 2
    finally:
        free.set()


def test_a_count_that_failed_in_part_is_not_used(monkeypatch):
    real, calls = flops._precision, itertools.count()
    monkeypatch.setattr(flops, "_precision", lambda *args: real(*args) if next(calls) % 3 else 1 / 0)
    with serve(model := mlp()) as monitor:
        for x in rows(4, 4):
            monitor.log(backward(model, x))
        monitor.get_stats()
        metrics = scrape(monitor.url)
    assert (metrics.value(catalog.MODEL_FLOPS), reason(metrics)) == (None, "not_counted")
