"""Loops as people write them, and the verdict that each must get."""

import math
import sys
import threading

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from tests.support.tools import wait_for
from tests.support.training import loss_of, mlp, train, watch


def kinds(monitor):
    return [one.kind for one in monitor.incidents() if one.severity != "info"]


def test_a_loop_that_skips_every_batch_is_a_stall():
    model = mlp()
    with watch(model, stall_after=0.2) as monitor:
        train(model, monitor, 5)
        wait_for(lambda: loss_of(model) is None or kinds(monitor))
    assert kinds(monitor) == ["stall"]


def test_a_stall_ends_when_the_loop_comes_back_to_close():
    model = mlp()
    with watch(model, stall_after=0.2) as monitor:
        train(model, monitor, 5)
        wait_for(lambda: kinds(monitor))
    assert [one.resolved_step for one in monitor.incidents()] == [5]


def test_ruined_running_statistics_stay_an_incident_though_the_batch_was_skipped():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    with watch(model, activations_every=10) as monitor:
        train(model, monitor, 60)
        monitor.log(model(torch.full((4, 8), math.nan)).mean())
        train(model, monitor, 300)
        assert model.eval()(torch.ones(2, 8)).isnan().all()
        assert monitor.explain().verdict.level == "critical"
        model.train()[1].reset_running_stats()
        train(model, monitor, 300)
        assert [one.resolved_step is not None for one in monitor.incidents() if one.kind == "nonfinite"] == [
            True
        ]


def test_a_checkpoint_saved_before_log_has_the_step_of_its_update(tmp_path):
    model = mlp()
    with watch(model, store=True) as monitor:
        train(model, monitor, 4, optimizer := torch.optim.SGD(model.parameters()))
        (loss := loss_of(model)).backward()
        optimizer.step()
        monitor.checkpoint(tmp_path / "before")
        monitor.log(loss)
        monitor.checkpoint(tmp_path / "after")
    assert [one.step for one in gl.open_run(monitor.directory).checkpoints()] == [5, 5]


def test_logging_each_micro_batch_is_no_forgotten_zero_grad():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with watch(model, store=True) as monitor:
        for number in range(1, 65):
            (loss := loss_of(model)).backward()
            if number % 32 == 0:
                optimizer.step()
                optimizer.zero_grad()
            monitor.log(loss)
    assert "gradients_kept" not in gl.open_run(monitor.directory).steps()
    assert kinds(monitor) == []


def test_steps_made_while_paused_are_not_vouched_for():
    model = mlp()
    with watch(model) as monitor:
        train(model, monitor, 30)
        monitor.pause()
        assert monitor.explain().verdict.level == "healthy"
        train(model, monitor, 1)
        assert monitor.explain().verdict.level == "unknown"
        monitor.resume()
        train(model, monitor, 1)
        assert monitor.explain().verdict.level == "healthy"


def test_an_exception_that_ends_the_training_thread_fails_the_run(monkeypatch):
    seen, monitors = [], []
    monkeypatch.setattr(threading, "excepthook", lambda ended: seen.append(ended.exc_type))

    def run():
        monitors.append(watch(model := mlp()))
        train(model, monitors[0], 3)
        raise OSError("the disk is full")

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert (str(monitors[0].explain().verdict.failure), seen) == ("OSError: the disk is full", [OSError])


def test_an_exit_status_shows_the_exception_behind_it():
    def run():
        with monitor:
            try:
                raise KeyError("label")
            except KeyError:
                sys.exit(1)

    monitor = watch(mlp())
    with pytest.raises(SystemExit):
        run()
    assert monitor.explain().verdict.failure.type == "KeyError"
