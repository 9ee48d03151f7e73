"""The checkpoint that an incident names is loaded, and must be as good as the run was."""

import copy
import math

import pytest
import torch
from torch import nn

from gradlens_otel.detectors.detection import Detection
from tests.detectors.runs import assign, during, healthy, scale
from tests.support.training import mlp, train, watch


@pytest.mark.parametrize(
    ("kind", "rate", "factor", "jump"),
    [(torch.optim.AdamW, 1e-3, 300, 300), (torch.optim.SGD, 0.05, 1000, 298)],
    ids=["saved just after the bad update", "NaN before the rise is an incident"],
)
def test_a_ruined_checkpoint_is_not_named(kind, rate, factor, jump):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 5))
    optimizer, saved = kind(model.parameters(), rate), {}

    def loss_of(model):
        x = torch.randn(64, 20)
        return nn.functional.cross_entropy(model(x), (x[:, :5] + 0.7 * torch.randn(64, 5)).argmax(1))

    with watch(model) as monitor:
        for step in range(1, 331):
            optimizer.param_groups[0]["lr"] *= factor if step == jump else 1
            (loss := loss_of(model)).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss)
            if step % 100 == 0:
                saved[step] = copy.deepcopy(model)
                monitor.checkpoint(f"{step}.pt")
    assert loss_of(saved[200]) < math.log(5) < loss_of(saved[300]) / 2
    assert {one.checkpoint_step for one in monitor.incidents() if one.severity == "critical"} == {200}


@pytest.mark.parametrize(("poisoned", "expected"), [("before", 20), ("after", 40)])
def test_weights_that_became_nan_around_the_save(poisoned, expected):
    with watch(model := mlp()) as monitor:
        train(model, monitor, 20)
        monitor.checkpoint("20.pt")
        train(model, monitor, 20)
        if poisoned == "before":
            model[2].weight.data[0, 0] = math.nan
        monitor.checkpoint("40.pt")
        model[2].weight.data[0, 0] = math.nan
        train(model, monitor, 3)
    assert [one.checkpoint_step for one in monitor.incidents() if one.kind == "nonfinite"] == [expected]


def named_by(samples):
    """With a checkpoint after every step."""
    detection = Detection()
    for sample in samples:
        detection.observe(sample)
        detection.checkpoint(sample.step, f"{sample.step}.pt", 1.0)
    return next(one.checkpoint_step for one in detection.incidents() if one.severity == "critical")


def test_a_usual_loss_vouches_for_the_weights_that_gave_it():
    samples = healthy(320)
    scale(during(samples, 301), "gradient_norm", 100)
    assert named_by(samples) == 300
    scale(during(samples, 301), "loss", 3)
    assert named_by(samples) == 299


@pytest.mark.parametrize(("high", "expected"), [((298, 300), 296), ((280, 280), 300)])
def test_only_the_unusual_steps_that_lead_up_to_a_nan_count(high, expected):
    samples = healthy(320)
    scale(during(samples, *high), "loss", 3)
    assign(during(samples, 301), loss=math.nan)
    assert named_by(samples) == expected
