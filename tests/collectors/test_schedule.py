"""`gradients_every`, and what an ordinary step reads on a device."""

import logging
import math

import pytest
import torch

import gradlens_otel as gl
from gradlens_otel.worker import cost
from tests.support.device import fake_device
from tests.support.training import float64_norms, loss_of, mlp, serve, train, watch
from tests.support.web import scrape

SPARSE = {"gradients_every": 10, "activations_every": 10**6}


def steps_read(monitor):
    history = monitor.get_history()
    return {
        step: norm
        for step, norm in zip(history["step"], history["global_grad_norm"], strict=True)
        if norm is not None
    }


@pytest.mark.parametrize("on_a_device", [False, True])
def test_every_tenth_gradient_is_read_and_is_right(on_a_device, monkeypatch, caplog):
    if on_a_device:
        fake_device(monkeypatch)
    model, truth = mlp(), {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with serve(model, **SPARSE) as monitor:
        for step in range(1, 206):
            for _ in range(2):
                (loss := loss_of(model)).backward()
            truth[step] = math.hypot(*float64_norms(model).values())
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss)
        read, metrics = steps_read(monitor), scrape(monitor.url)
    assert [step for step in read if step > 50] == list(range(60, 201, 10))
    assert read == pytest.approx({step: truth[step] for step in read}, rel=1e-5)
    assert (metrics.value("gradlens_step"), metrics.value("gradlens_gradient_norm")) == (205, read[200])
    assert len(metrics.find("gradlens_layer_gradient_norm")) == 3
    assert (monitor.explain().verdict.level, monitor.incidents(), caplog.messages) == ("healthy", [], [])


def test_an_unusual_loss_is_read_in_its_own_step_and_an_incident_has_every_step():
    model = mlp()
    with watch(model, **SPARSE) as monitor:
        train(model, monitor, 102)
        model[2].weight.data[0, 0] = math.nan
        for _ in range(15):
            train(model, monitor, 1)
            monitor.get_stats()
    assert set(range(103, 118)) <= steps_read(monitor).keys()
    assert [(one.kind, one.step, one.layer) for one in monitor.incidents()] == [("nonfinite", 103, "2")]


def test_gradients_that_explode_behind_a_calm_loss_are_found():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-12)
    with watch(model, **SPARSE) as monitor:
        train(model, monitor, 302, optimizer)
        model[2].weight.register_hook(lambda gradient: 1e5 * gradient)
        for _ in range(40):
            train(model, monitor, 1, optimizer)
            monitor.get_stats()
    (found,) = [one for one in monitor.incidents() if one.severity == "critical"]
    assert (found.kind, found.step, found.layer) == ("exploding_gradients", 310, "2")


def test_a_layer_without_a_gradient_is_found_after_as_many_steps():
    model = mlp()
    model[0].register_forward_hook(lambda module, inputs, output: output.detach())
    with watch(model, **SPARSE) as monitor:
        train(model, monitor, 220)
    assert [(one.kind, one.layer) for one in monitor.incidents()] == [("not_learning", "0")]


def test_a_save_between_an_unread_update_and_its_log_has_that_step(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with watch(model, store=True, directory=tmp_path, **SPARSE) as monitor:
        train(model, monitor, 63, optimizer)
        (loss := loss_of(model)).backward()
        optimizer.step()
        torch.save(model.state_dict(), tmp_path / "model.pt")
        monitor.log(loss)
        optimizer.zero_grad()
        train(model, monitor, 3, optimizer)
    assert [(one.step, one.healthy) for one in gl.open_run(monitor.directory).checkpoints()] == [(64, True)]


def test_it_gives_way_to_a_scaler_and_is_refused_with_protection(caplog):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pytest.raises(gl.SettingError, match="protect must see every gradient"):
        watch(model, protect="skip", **SPARSE)
    with watch(model, **SPARSE) as monitor:
        for _ in range(40):
            scaler.scale(loss := loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.log(loss)
    assert (len(steps_read(monitor)), caplog.text.count("in spite of gradients_every")) == (40, 1)


@pytest.mark.parametrize(("much", "times"), [(0.0, 1), (10.0, 0)])
def test_a_high_cost_is_said_once(much, times, monkeypatch, caplog):
    for name, value in {"MUCH": much, "_SETTLED": 5, "_STEPS": 10}.items():
        monkeypatch.setattr(cost, name, value)
    with watch(model := mlp()) as monitor, caplog.at_level(logging.WARNING):
        for _ in range(5):
            train(model, monitor, 10)
            monitor.get_stats()
    assert caplog.text.count("gradients_every=10 lowers that") == times


@pytest.mark.parametrize("lagging", [False, True])
def test_on_a_device_the_weights_are_read_only_if_the_loss_may_be_bad(lagging, monkeypatch):
    device, model, sizes, norm = fake_device(monkeypatch), mlp(), [], torch._foreach_norm
    with watch(model, activations_every=10**6) as monitor:
        train(model, monitor, 20)
        monkeypatch.setattr(
            torch,
            "_foreach_norm",
            lambda some, *more, **named: sizes.append(len(some)) or norm(some, *more, **named),
        )
        device.lagging = lagging
        train(model, monitor, 1)
        assert sizes == [6] * (1 + lagging)
        model[2].weight.data[3, 3] = math.nan
        train(model, monitor, 15)
        device.lagging = False
    assert [(one.kind, one.step, one.layer) for one in monitor.incidents()] == [("nonfinite", 22, "2")]
    assert device.waits == []
