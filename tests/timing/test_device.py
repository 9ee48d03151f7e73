"""On a GPU, times are the device's own, though the host runs ahead of it."""

import gc
import time

import pytest
import torch

import gradlens_otel as gl
from gradlens_otel.torch_access import copier
from tests.support.device import fake_device, needs_gpu
from tests.support.tools import wait_for
from tests.support.training import mlp, serve, train, watch
from tests.support.web import scrape
from tests.timing.conftest import per_step

KERNELS = {"forward": 2, "backward": 4, "optimizer": 8}


@pytest.mark.parametrize(("loader", "starved"), [(11, 0), (20, 6)])
def test_data_is_the_time_for_which_the_device_starved(job, loader, starved):
    device, job.seconds["data"], job.seconds["other"] = job.on_a_device(), loader, 0
    with serve(job.model, peak_flops=1e9, flops_per_step=1e9) as monitor:
        job.train(monitor, 41)
        device.synchronize()
        timing, metrics = monitor.timing(), scrape(monitor.url)
    assert per_step(timing) == pytest.approx(KERNELS | {"data": starved, "other": 0})
    assert (timing.bottleneck, timing.step_seconds) == (
        "data" if starved else None,
        pytest.approx(14 + starved),
    )
    assert metrics.value("gradlens_phase_seconds_total", phase="data") == pytest.approx(loader + 40 * starved)
    assert metrics.value("gradlens_mfu_ratio") == pytest.approx(1 / (14 + starved))
    assert ("pin_memory" in timing.advice) == bool(starved)
    assert device.waits == device.faults == []


def test_each_time_is_filed_under_its_own_step(job, tmp_path):
    device, job.seconds["data"], job.seconds["other"] = job.on_a_device(), 0, 0
    with watch(job.model, store=True, directory=tmp_path) as monitor:
        for step, x in enumerate(job.loader(200), 1):
            job.seconds["backward"] = step
            job.step(monitor, x)
            if step % 10 == 0:
                with monitor.phase("eval"):
                    device.synchronize()  # which is the steps' time, and not the evaluation's
                    job.sleep(3)
    steps = gl.open_run(monitor.directory).steps()
    assert steps["backward_seconds"][1:] == pytest.approx(steps["step"][1:])
    assert monitor.timing().seconds["eval"] == pytest.approx(60)
    assert device.events_made < 100


@pytest.mark.parametrize("hidden", [False, True])
def test_a_pause_of_the_host_counts_only_if_the_device_ran_dry(job, hidden):
    device, job.seconds["data"], job.seconds["other"] = job.on_a_device(), 0, 0
    with watch(job.model) as monitor:
        for x in job.loader(4):
            job.step(monitor, x)
            if not hidden:
                device.synchronize()
            with monitor.phase("data"):
                gc.collect()
        device.synchronize()
    assert (monitor.timing().seconds["gc"] > 0) != hidden


def test_nothing_enters_a_captured_graph(job):
    device = job.on_a_device()
    with watch(job.model) as monitor:
        job.train(monitor, 3)
        with device.capture():
            job.train(monitor, 1)
        job.train(monitor, 4)
        device.synchronize()
    assert device.faults == []
    assert (monitor.timing().steps, len(monitor.get_history()["step"])) == (5, 8)


def test_a_model_on_several_devices_has_a_step_time_and_no_parts(job, monkeypatch):
    device = job.on_a_device()
    monkeypatch.setattr(copier, "gpus_of", lambda tensors: frozenset((0, 1)))
    with watch(job.model) as monitor:
        job.train(monitor, 4)
        device.synchronize()
    assert (monitor.timing().seconds, monitor.timing().step_seconds) == ({}, pytest.approx(17))


def test_a_stuck_kernel_is_a_stall_though_the_host_goes_on(monkeypatch):
    device, model = fake_device(monkeypatch), mlp()
    with serve(model, stall_after=0.4) as monitor:
        train(model, monitor, 5)
        monitor.get_stats()
        device.lagging = True

        def stalled():
            train(model, monitor, 1)
            return scrape(monitor.url).value("gradlens_incident_active", kind="stall", severity="critical")

        wait_for(stalled)
        assert scrape(monitor.url).value("gradlens_step") == 5
        device.lagging = False


def test_a_nan_does_not_wait_for_its_steps_time(monkeypatch):
    monkeypatch.setattr("gradlens_otel.worker.untimed.LEAST_PATIENCE", 60)
    device, model = fake_device(monkeypatch), mlp()
    with serve(model) as monitor:
        train(model, monitor, 2)
        device.lagging = True
        monitor.log(torch.tensor(float("nan")))
        device.catch_up()  # and the training thread does not poll again
        assert scrape(monitor.url).value("gradlens_nonfinite_steps_total", source="loss") == 1


@needs_gpu
def test_on_a_real_gpu_a_hidden_loader_is_not_blamed():
    model, x = torch.nn.Linear(4096, 4096, device="cuda"), torch.randn(65536, 4096, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with watch(model) as monitor:
        for _ in monitor.track(map(time.sleep, [0.002] * 60)):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            monitor.log(loss)
        torch.cuda.synchronize()
        timing = monitor.timing()
    assert timing.seconds["data"] < 0.02 * timing.total_seconds < timing.seconds["forward"]
