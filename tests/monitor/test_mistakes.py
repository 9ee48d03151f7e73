"""A newcomer's mistakes are named."""

import pytest
import torch

import gradlens_otel as gl
from tests.support.training import loss_of, mlp, serve, train, watch
from tests.support.web import scrape


def test_a_loop_with_no_log(caplog):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model):
        for _ in range(210):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len([message for message in caplog.messages if "no call of log()" in message]) == 1


@pytest.mark.parametrize(("name", "hint"), [("name", "'run'"), ("optimizers", r"optimizer=\[")])
def test_settings_of_other_tools(name, hint):
    with pytest.raises(gl.SettingError, match=hint):
        gl.watch(mlp(), **{name: "x"})


def test_log_before_backward(caplog):
    with watch(model := mlp()) as monitor:
        train(model, monitor, 2)
    assert caplog.messages == []
    with watch(model) as monitor:
        monitor.log(loss_of(model))
    assert "log() came before any backward()" in caplog.text


def test_each_bad_metric_is_named(caplog):
    with watch(mlp()) as monitor:
        monitor.log(1.0, {"a": "x", "b": [1, 2]})
    assert [message.split(":")[1] for message in caplog.messages] == [
        f" log() ignores metric {n!r}" for n in "ab"
    ]


@pytest.mark.parametrize("stepping", [False, True], ids=["no step", "zero_grad before step"])
def test_an_optimizer_that_changes_nothing(stepping):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model) as monitor:
        for _ in range(400):
            (loss := loss_of(model)).backward()
            optimizer.zero_grad()
            if stepping:
                optimizer.step()
            monitor.log(loss)
    assert [one.cause for one in monitor.explain() if one.incident.kind == "not_learning"] == ["no_update"]


def test_a_peak_in_teraflops(caplog):
    with serve(model := mlp(), peak_flops=312) as monitor:
        train(model, monitor, 5)
        scrape(monitor.url)
    assert "such as 312e12" in caplog.text
