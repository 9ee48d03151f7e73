"""monitor.clip_grad_norm_, against float64."""

import copy
import gc
import math

import pytest
import torch

from tests.support.device import fake_device
from tests.support.training import assert_norms, float64_norms, loss_of, mlp, watch

STEPS = 11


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


@pytest.mark.parametrize(("micros", "max_norm"), [(1, 0.01), (3, 0.01), (1, 1e6), (1, math.inf)])
def test_it_clips_the_whole_gradient(micros, max_norm):
    model = mlp()
    with watch(model) as monitor:
        run(model, monitor, STEPS, micros=micros, max_norm=max_norm)


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_scaler(fused):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=4)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with watch(model) as monitor:
        for step in range(STEPS + 8):
            skip = step in (0, STEPS + 3)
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


@pytest.mark.parametrize("state", ["off", "paused", "closed"])
def test_it_gives_the_same_weights_whatever_the_monitors_state(state):
    def weights(state):
        torch.manual_seed(0)
        model = mlp()
        with watch(model, enabled=state != "off") as monitor:
            {"paused": monitor.pause, "closed": monitor.close}.get(state, lambda: None)()
            run(model, monitor, STEPS, check=False)
        return list(model.parameters())

    torch.testing.assert_close(weights(state), weights("on"), rtol=0, atol=0)


CHANGES = {
    "in place": lambda layer: layer.weight.grad.mul_(50),
    "replaced": lambda layer: setattr(layer.weight, "grad", layer.weight.grad * 50),
    "through data": lambda layer: layer.weight.grad.data.mul_(50),
}


@pytest.mark.parametrize("how", CHANGES)
def test_gradients_that_change_after_backward_are_clipped_as_they_are_and_reported_as_they_were(how):
    model = mlp()
    with watch(model) as monitor:
        run(model, monitor, STEPS)
        run(model, monitor, 3, lambda: CHANGES[how](model[2]))


@pytest.mark.parametrize("stepping", [False, True])
def test_a_step_that_is_not_clipped_keeps_its_figures(stepping):
    model = mlp()
    with watch(model) as monitor:
        run(model, monitor, STEPS)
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
        run(model, monitor, STEPS)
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
        run(model, monitor, 2 * STEPS)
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
