"""The calls that a loop makes, seen through the getters and the endpoint."""

import math
import threading
import time

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from gradlens_otel.loop.stopwatch import Stopwatch
from tests.support.tools import wait_for
from tests.support.training import loss_of, mlp, serve, train, watch
from tests.support.web import scrape


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (print, {}, "needs a torch.nn.Module"),
        ({"a": 1}, {}, "'a' has a int"),
        (nn.Identity(), {"prot": 1}, "Did you mean 'port'"),
        (nn.Identity(), {"port": "high"}, "port must be a whole number"),
        (nn.Identity(), {"scaler": 2.0}, "scaler must be"),
        (nn.Identity(), {"detectors": {"spikes": False}}, "Did you mean 'spike'"),
    ],
)
def test_wrong_arguments_raise_from_watch_and_start_nothing(model, settings, message):
    threads = set(threading.enumerate())
    with pytest.raises((TypeError, ValueError), match=message):
        gl.watch(model, **settings)
    assert set(threading.enumerate()) <= threads


def test_throughput(capsys):
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[2:].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.01)
    with serve(model, run="mine") as monitor:
        train(model, monitor, 3, optimizer, samples=32, tokens=torch.tensor(100))
        monitor.log(2.5, {"val acc@5": torch.tensor(0.25)}, step=1000)
        monitor.log(1.5)
        metrics = scrape(monitor.url)
    expected = {"step": 1001, "steps_total": 5, "samples_total": 96, "tokens_total": 300, "loss": 1.5}
    expected["step_duration_seconds_count"] = 4
    assert {name: metrics.value(f"gradlens_{name}", run="mine", rank="0") for name in expected} == expected
    assert metrics.by("group", "gradlens_learning_rate") == {"0": 0.5, "1": 0.01}
    assert metrics.by("name", "gradlens_custom") == {"val acc@5": 0.25}
    assert metrics.value("gradlens_host_memory_bytes") > 1e7
    assert capsys.readouterr().err.count(monitor.url) == 1


@pytest.mark.parametrize("bad", ["high", torch.ones(3), object(), [1, 2]])
def test_a_bad_value_is_named_and_the_rest_is_kept(bad, caplog):
    with watch(mlp()) as monitor:
        monitor.log(1.0, {"good": 2, "bad": bad}, tokens=bad, step=bad)
    stats = monitor.get_stats()
    assert (stats["step"], stats["loss"], stats["custom_metrics"]) == (1, 1.0, {"good": 2})
    assert "log() ignores" in caplog.text


def test_phases_and_the_wait_for_data(monkeypatch):
    passed = [time.monotonic()]
    monkeypatch.setattr(Stopwatch.__init__, "__defaults__", (lambda: sum(passed),))

    def slow():
        for _ in range(3):
            passed.append(5)
            yield

    with serve(mlp()) as monitor:
        for _ in monitor.track(slow()):
            monitor.log(1.0)
        with monitor.phase("eval"):
            passed.append(30)
        monitor.log(1.0)
        with monitor.phase("checkpoint"):
            metrics = scrape(monitor.url)
    seconds = metrics.by("phase", "gradlens_phase_seconds_total")
    assert (seconds["data"], seconds["eval"]) == pytest.approx((15, 30))
    assert metrics.value("gradlens_step_duration_seconds_sum") == pytest.approx(10)
    assert [phase for phase, on in metrics.by("phase", "gradlens_phase").items() if on] == ["checkpoint"]


def test_a_tracked_loader_is_still_a_loader():
    with watch(mlp()) as monitor:
        loader = monitor.track(torch.utils.data.DataLoader(range(4), batch_size=2))
        assert (len(loader), loader.batch_size, next(loader).tolist()) == (2, 2, [0, 1])
        assert [[batch.tolist() for batch in loader] for _ in range(2)] == [[[0, 1], [2, 3]]] * 2


def test_a_nan_loss_never_looks_like_the_last_healthy_one():
    with serve(mlp()) as monitor:
        monitor.log(1.0, {"accuracy": 0.5})
        monitor.log(math.nan, {"accuracy": math.inf})
        metrics = scrape(monitor.url)
    assert not metrics.find("gradlens_loss") + metrics.find("gradlens_custom")
    assert metrics.by("source", "gradlens_nonfinite_steps_total") == {"loss": 1, "gradient": 0, "weight": 0}
    assert monitor.get_stats()["nan_alert"] == "Loss"


def test_pause_collects_nothing_and_opens_no_stall():
    model = mlp()
    with watch(model, stall_after=0.5) as monitor:
        train(model, monitor, 1)
        monitor.pause()
        train(model, monitor, 2)
        time.sleep(1)
        monitor.resume()
        train(model, monitor, 1)
    assert monitor.get_history()["step"] == [1, 4]
    assert monitor.get_stats()["global_grad_norm"] > 0
    assert monitor.incidents() == []


def test_a_stall_names_the_phase_and_the_line_and_the_endpoint_answers(caplog):
    def stuck():
        yield
        wait_for(lambda: scrape(monitor.url).value("gradlens_incident_active", kind="stall"))
        yield

    with serve(mlp(), stall_after=0.3) as monitor:
        for _ in monitor.track(stuck()):
            monitor.log(1.0)
        wait_for(lambda: monitor.incidents()[0].resolved_step)
    (incident,) = monitor.incidents()
    assert (incident.kind, incident.severity, incident.step) == ("stall", "critical", 1)
    assert "in phase data, at " in incident.message
    assert ".py:" in incident.message
    assert incident.message in caplog.text


def test_undeclared_validation_is_progress_and_a_hung_checkpoint_is_not():
    model = mlp()
    with watch(model, stall_after=0.5) as monitor:
        train(model, monitor, 30)
        end = time.monotonic() + 1.5
        with torch.no_grad():
            while time.monotonic() < end:
                loss_of(model)
        with monitor.phase("checkpoint"):
            time.sleep(1)
            assert monitor.incidents() == []
            assert "phase checkpoint" in wait_for(monitor.incidents)[0].message


def explode(model):
    return [parameter.register_hook(lambda gradient: gradient * 1e4) for parameter in model[2].parameters()]


def test_callbacks_run_in_log_and_only_stop_training_comes_out():
    model, seen = mlp(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    with serve(model) as monitor:
        monitor.on_incident(lambda incident: 1 / 0)

        @monitor.on_incident
        def stop(incident):
            if incident.severity == "critical":
                raise gl.StopTraining

        monitor.on_incident(
            lambda incident: seen.append((incident.kind, incident.layer, threading.get_ident()))
        )
        train(model, monitor, 250, optimizer)
        explode(model)
        with pytest.raises(gl.StopTraining):
            train(model, monitor, 10, optimizer)
        metrics = scrape(monitor.url)
    assert seen == [("exploding_gradients", "2", threading.get_ident())]
    assert metrics.value("gradlens_errors_total", component="callbacks") == 1
    assert metrics.value("gradlens_incident_onset_step", kind="exploding_gradients") == 251


def test_rebaseline_ends_an_incident_which_a_slow_scrape_still_sees():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    with serve(model) as monitor:
        train(model, monitor, 250, optimizer)
        explode(model)
        train(model, monitor, 20, optimizer)
        monitor.rebaseline()
        train(model, monitor, 250, optimizer)
        metrics = scrape(monitor.url)
    assert [(one.step, one.resolved_step) for one in monitor.incidents() if one.severity == "critical"] == [
        (251, 270)
    ]
    for name in ("incident_active", "incidents_total"):
        assert metrics.value(f"gradlens_{name}", kind="exploding_gradients", severity="critical") == 1


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("weight", "weights of layer 2"),
        ("forward", "output of layer 2"),
        ("input", "input of layer 0"),
        ("backward", "backward pass of layer 2"),
    ],
)
def test_nonfinite_names_its_origin(source, words):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(model, activations_every=1) as monitor:
        train(model, monitor, 5, optimizer)
        if source == "weight":
            model[2].weight.data[0, 0] = math.nan
        elif source == "forward":
            model[2].register_forward_pre_hook(lambda _, inputs: inputs[0] * math.inf)
        elif source == "input":
            model[0].register_forward_pre_hook(lambda _, inputs: inputs[0] * math.nan)
        else:
            model[2].register_forward_hook(lambda _, __, output: output + (0 * output).abs().sqrt())
        train(model, monitor, 3, optimizer)
    (incident,) = monitor.incidents()
    assert (incident.kind, incident.severity, incident.step) == ("nonfinite", "critical", 6)
    assert words in incident.message


def test_disabled_by_the_environment(monkeypatch):
    monkeypatch.setenv("GRADLENS_ENABLED", "0")
    model = mlp()
    with gl.watch(model) as monitor, monitor.phase("eval"):
        train(model, monitor, 1)
        assert list(monitor.track([1])) == [1]
        assert not model[0].weight._post_accumulate_grad_hooks
    assert (monitor.url, monitor.incidents(), monitor.get_history()["loss"]) == (None, [], [])


def test_a_dropped_monitor_frees_its_port_for_the_next(caplog):
    first = serve(mlp())
    url = first.url
    del first
    assert scrape(url).value("gradlens_run_state", state="finished") == 1
    with serve(mlp(), port=int(url.rsplit(":", 1)[1])) as second:
        assert second.url == url
