"""Causes, outlooks and blame, on real training."""

import json
import math
import subprocess
import sys
import time

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import gradlens_otel as gl
from benchmarks.causes.faults import RIGHT, trial
from gradlens_otel.cli import main
from gradlens_otel.demo.faults import FAULTS
from tests.support.stored import Job, stored
from tests.support.tools import ROOT
from tests.support.training import watch


@pytest.mark.parametrize("name", [name for name in RIGHT if name not in ("memory_leak", "hung_loader")])
def test_a_planted_fault_is_named_live_and_from_the_store(name, tmp_path):
    live, from_store = trial(name, FAULTS[name].training("mlp", 0), tmp_path, at=120)
    assert live.cause == RIGHT[name]
    assert str(live) == str(from_store)


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_nine_in_ten_causes_are_right_on_models_that_the_rules_never_saw():
    assert subprocess.run([sys.executable, "-m", "benchmarks.causes"], cwd=ROOT).returncode == 0


def test_a_stall_in_the_loader_is_its_fault_and_one_elsewhere_is_unknown():
    def until_stalled(count):
        while len(monitor.incidents()) < count:
            time.sleep(0.02)

    def loader():
        until_stalled(1)
        yield

    with watch(nn.Linear(1, 1), stall_after=0.2) as monitor:
        monitor.log(1.0)
        for _ in monitor.track(loader()):
            monitor.log(1.0)
        until_stalled(2)
    assert [one.cause for one in monitor.explain()] == ["data_loader", "unknown"]


def test_a_slowdown_in_the_loader_is_its_fault():
    def loader():
        for seconds in [0.005] * 200 + [0.06] * 50:
            yield time.sleep(seconds)

    with watch(nn.Linear(1, 1), detectors={"slowdown": {"factor": 4, "lost_seconds": 0.5}}) as monitor:
        for _ in monitor.track(loader()):
            monitor.log(1.0)
    assert [(one.incident.kind, one.cause) for one in monitor.explain()] == [("slowdown", "data_loader")]


@pytest.mark.parametrize(
    ("after", "outlook"),
    [
        ([9] * 6, "unknown"),
        ([9] * 60, "rollback"),
        ([9] * 10 + [1] * 15, "recovering"),
        ([9] * 10 + [1] * 60, "recovered"),
    ],
)
def test_a_bare_loss_has_an_outlook_and_no_cause(after, outlook):
    with watch(nn.Linear(1, 1)) as monitor:
        for step, loss in enumerate([1] * 200 + after):
            monitor.log(loss + 0.01 * math.sin(step))
    [told] = monitor.explain()
    assert (told.cause, told.outlook) == ("unknown", outlook)


def test_a_change_of_data_is_not_blamed_on_the_learning_rate():
    job = Job(rate=1e-4)
    with watch(job.model, activations_every=20) as monitor:
        job.train(monitor, 200)
        shifted = job.model.register_forward_hook(lambda module, inputs, output: output - 5)
        job.train(monitor, 40)
        shifted.remove()
    assert monitor.explain()[0].cause == "data_change"


def test_the_layer_that_moved_first_is_named(tmp_path):
    job = Job()
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 200)
        job.set_rate(0)
        job.model[2].weight.register_hook(lambda gradient: gradient * 1e4)
        job.train(monitor, 20)
    result = CliRunner().invoke(main, ["explain", str(monitor.directory), "--json"])
    [told] = map(json.loads, result.stdout.splitlines())
    assert (told["cause"], told["first_layer"]) == ("unstable_layer", "2")
    assert "The gradient of layer 2 moved first, at step 201." in told["evidence"]
    assert CliRunner().invoke(main, ["explain", str(monitor.directory)]).stdout == f"{monitor.explain()}\n"


def test_the_rank_with_the_bad_loss_is_named(tmp_path, monkeypatch):
    """Each rank's gradient is NaN, as after a reduction, but only one's loss is."""
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        job = Job()
        with stored(job.model, tmp_path) as monitor:
            job.train(monitor, 30)
            (job.model(torch.ones(1, 8)).sum() * math.nan).backward()
            monitor.log(math.nan if rank == 2 else 1.0)
        assert monitor.explain()[0].cause == ("bad_batch" if rank == 2 else "other_rank")
    [told] = gl.open_run(tmp_path / "a").explain()
    assert (told.cause, "At the onset, the loss was off on rank 2 only." in told.evidence) == (
        "bad_batch",
        True,
    )
    assert gl.open_run(tmp_path / "a", rank=1).figures == []


class Chain(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.activation = activation

    def forward(self, x):
        return self.last(self.activation(self.layer(self.first(x))))


def blame_of(model, shape=(64, 8), loss=lambda y: (y - torch.randn_like(y)).square().mean(), alike=False):
    with watch(model) as monitor:
        assert "next training step" in str(monitor.explain("layer"))
        x = torch.randn(shape)
        loss(model(x[:1] + 1e-5 * x if alike else x)).backward()
        monitor.log(1.0)
        return monitor.explain("layer")[0]


@pytest.mark.parametrize("shape", [(64, 8), (8, 8, 8)])
@pytest.mark.parametrize(
    "activation", [torch.relu, torch.relu_, nn.GELU(), nn.Sigmoid()], ids=["relu", "relu_", "GELU", "Sigmoid"]
)
@pytest.mark.parametrize("cause", ["zero_inputs", "closed_activation", "upstream_gradient"])
def test_the_blame_for_a_near_zero_gradient(cause, activation, shape):
    torch.manual_seed(0)
    model = Chain(activation)
    with torch.no_grad():
        if cause == "closed_activation":
            model.layer.bias.fill_(-15)
        for parameter in {"zero_inputs": model.first, "upstream_gradient": model.last}.get(
            cause, nn.ReLU()
        ).parameters():
            parameter.mul_(1e-8)
    told = blame_of(model, shape)
    assert (told.cause, told.blame[cause] > 0.75, sum(told.blame.values())) == (cause, True, pytest.approx(1))


def test_cancellation_is_blamed_and_a_healthy_layer_gets_no_blame():
    torch.manual_seed(0)
    opposed = blame_of(Chain(torch.tanh), loss=lambda y: y[::2].sum() - y[1::2].sum(), alike=True)
    assert (opposed.cause, opposed.blame["cancellation"] > 0.75) == ("cancellation", True)
    assert "was not near zero" in str(blame_of(Chain(torch.relu)))
    assert "no gradient reaches" in str(blame_of(Chain(torch.Tensor.detach)))
    with watch(Chain(None)) as monitor, pytest.raises(ValueError, match="Did you mean 'layer'"):
        monitor.explain("layre")


def test_an_incident_brings_its_blame_and_training_stays_the_same(tmp_path):
    def train(**settings):
        fault = FAULTS["deep_sigmoid"]
        training = fault.training("mlp", 0)
        with stored(training.model, tmp_path, **settings) as monitor:
            for batch in fault.batches(training, 170, 1):
                monitor.log(training.step(batch))
                monitor.incidents()
        return monitor, list(training.model.parameters())

    (monitor, watched), (_, plain) = train(), train(enabled=False)
    assert gl.open_run(monitor.directory).explain()[0].blame == monitor.explain()[0].blame
    assert monitor.explain()[0].blame["upstream_gradient"] > 0.5
    assert all(map(torch.equal, watched, plain))
