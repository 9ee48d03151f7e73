"""monitor.clip_grad_norm_, against float64."""

import copy
import gc
import math

import pytest
import torch

from gradlens_otel.collectors.gradients.norms import Norms
from gradlens_otel.collectors.gradients.shared_read import TRIAL_EVERY, TRIALS
from tests.support.device import fake_device
from tests.support.training import assert_norms, float64_norms, loss_of, mlp, watch

SHARED = TRIALS + 3  # steps after which the read is shared


def clip_and_check(monitor, model, max_norm=0.01):
    before = [parameter.grad.double() + 0 for parameter in model.parameters()]
    total = math.hypot(*(gradient.norm() for gradient in before))
    assert monitor.clip_grad_norm_(max_norm).item() == pytest.approx(total, rel=1e-6)
    for parameter, gradient in zip(model.parameters(), before, strict=True):
        expected = gradient * min(1, max_norm / (total + 1e-6))
        torch.testing.assert_close(parameter.grad.double(), expected, rtol=2e-6, atol=0)


def run(model, monitor, steps, change=lambda: None, micros=1, max_norm=0.01, check=True):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        for _ in range(micros):
            loss_of(model).backward()
        expected = float64_norms(model)
        change()
        clip_and_check(monitor, model, max_norm)
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(1.0)
        if check:
            assert_norms(monitor, expected)


@pytest.fixture
def torchs_calls(monkeypatch):
    calls, real = [], torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *given: calls.append(1) or real(*given))
    return calls


@pytest.mark.parametrize(("micros", "max_norm"), [(1, 0.01), (3, 0.01), (1, 1e6), (1, math.inf)])
def test_one_read_a_step_serves_both(micros, max_norm, monkeypatch, torchs_calls):
    model, reads, read = mlp(), [], Norms.__call__
    with watch(model, activations_every=10**6) as monitor:
        run(model, monitor, SHARED, micros=micros, max_norm=max_norm)
        torchs_calls.clear()
        monkeypatch.setattr(Norms, "__call__", lambda *given: reads.append(1) or read(*given))
        run(model, monitor, 5, micros=micros, max_norm=max_norm)
        assert (len(reads), torchs_calls) == (5, [])


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_scaler(fused):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with watch(model) as monitor:
        for step in range(SHARED + 8):
            skip = step in (0, SHARED + 3)
            scaler.scale(loss_of(model) * (math.inf if skip else 1)).backward()
            expected = float64_norms(model, scaler.get_scale())
            scaler.unscale_(optimizer)
            monitor.clip_grad_norm_(0.01) if skip else clip_and_check(monitor, model)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.log(1.0)
            if not skip:
                assert_norms(monitor, expected)
    assert monitor.incidents() == []


@pytest.mark.parametrize("state", ["off", "paused", "closed", "failed"])
def test_it_falls_back_to_torchs_function(state, torchs_calls, monkeypatch):
    model = mlp()
    with watch(model, enabled=state != "off") as monitor:
        run(model, monitor, SHARED, check=False)
        if state == "failed":
            monkeypatch.setattr(Norms, "__call__", lambda *_: 1 / 0)
        {"paused": monitor.pause, "closed": monitor.close}.get(state, lambda: None)()
        torchs_calls.clear()
        run(model, monitor, 8, check=False)
    assert len(torchs_calls) == 8


CHANGES = {
    "in place": lambda layer: layer.weight.grad.mul_(50),
    "replaced": lambda layer: setattr(layer.weight, "grad", layer.weight.grad * 50),
    "through data": lambda layer: layer.weight.grad.data.mul_(50),
}


@pytest.mark.parametrize("how", CHANGES)
def test_gradients_that_change_on_every_step_are_clipped_as_they_are(how, torchs_calls):
    model = mlp()
    with watch(model) as monitor:
        run(model, monitor, 2 * SHARED, lambda: CHANGES[how](model[2]))
    assert how == "through data" or len(torchs_calls) == 2 * SHARED


@pytest.mark.parametrize("how", CHANGES)
def test_a_change_that_comes_late_is_clipped_rightly_and_ends_the_sharing(how):
    model = mlp()
    with watch(model) as monitor:
        run(model, monitor, SHARED)
        run(
            model,
            monitor,
            TRIAL_EVERY if how == "through data" else 1,
            lambda: CHANGES[how](model[2]),
            check=False,
        )
        assert how == "through data" or monitor.get_stats()["global_grad_norm"] is None
        run(model, monitor, 3, lambda: CHANGES[how](model[2]))


@pytest.mark.parametrize("stepping", [False, True])
def test_a_step_that_is_not_clipped_keeps_its_figures(stepping):
    model = mlp()
    with watch(model) as monitor:
        run(model, monitor, SHARED)
        loss_of(model).backward()
        expected = float64_norms(model)
        if stepping:
            torch.optim.SGD(model.parameters()).step()
            model.zero_grad()
        monitor.log(1.0)
        assert_norms(monitor, expected)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_infinity_come_out_as_from_torch(bad):
    model, twin = mlp(), mlp()
    with watch(model) as monitor:
        run(model, monitor, SHARED)
        model[2].bias.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(0), bad))
        loss_of(model).backward()
        for theirs, ours in zip(twin.parameters(), model.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        results = monitor.clip_grad_norm_(1), torch.nn.utils.clip_grad_norm_(twin.parameters(), 1)
        monitor.log(1.0)
    torch.testing.assert_close(*results, equal_nan=True)
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (model, twin)), equal_nan=True)
    assert monitor.get_stats()["nan_alert"] == "Gradient@2.bias"


def test_on_a_device_it_waits_for_nothing(monkeypatch):
    model, device = mlp(), fake_device(monkeypatch)
    with watch(model) as monitor:
        run(model, monitor, 2 * SHARED)
    assert device.waits == []


def test_a_dropped_wrapper_and_a_copy_are_still_clipped():
    model = mlp()
    model.monitor = watch(torch.nn.Sequential(model))
    model.monitor.close()
    gc.collect()
    run(model, model.monitor, 1, check=False)
    model.monitor = watch(model, enabled=False)
    twin = copy.deepcopy(model)
    run(twin, twin.monitor, 1, check=False)
