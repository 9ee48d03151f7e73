"""The first operation that is not finite, and its module."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.causes.models import DEVELOPMENT
from benchmarks.causes.origins import scored, trial
from benchmarks.causes.planted import PLANTED, Division, Logarithm
from tests.support.culprits import dataset, fit, net
from tests.support.device import fake_device
from tests.support.training import watch


@pytest.mark.parametrize(
    ("name", "operation", "cause"),
    [
        ("log", "LogBackward0", "unsafe_operation"),
        ("division", "DivBackward0", "unsafe_operation"),
        ("empty_softmax", "SoftmaxBackward0", "unsafe_operation"),
        ("half_overflow", "BmmBackward0", "overflow"),
        ("sqrt_backward", "SqrtBackward0", "unsafe_operation"),
        ("infinite_target", "SubBackward0", "bad_batch"),
    ],
)
def test_a_planted_operation_is_named_with_its_module(name, operation, cause):
    told, module, culprits = trial(PLANTED[name], *DEVELOPMENT["blocks"], seed=0)
    assert (told[0].operation, told[0].cause) == (operation, cause)
    assert scored(told, module, culprits) == (True, True if culprits else None, 0)
    assert len(told[0].batch.indices) == (1 if culprits else 8)
    assert not [line for line in told[0].evidence if " moved " in line]


def broken(model, site, monitor, loss_of=lambda out: out.square().mean(), **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for step in range(1, 13):
        site.margin = float(step != 10)
        (loss := loss_of(model(torch.randn(8, 8)))).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.log(loss)


def test_an_operation_of_the_loss_function_is_put_in_no_module():
    model, site = net(), Logarithm()
    with watch(model) as monitor:
        broken(model, site, monitor, lambda out: site(out).mean())
    told = monitor.explain()[0]
    assert (told.operation, told.incident.layer, told.cause) == ("LogBackward0", None, "unsafe_operation")
    assert "LogBackward0, after layer 2." in told.incident.message


def test_a_masks_infinity_is_passed_over():
    class Masked(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(8) > 5, -math.inf).log_softmax(-1).exp()

    model = nn.Sequential(nn.Linear(8, 8), Masked(), nn.Linear(8, 8), Logarithm(), nn.Linear(8, 1))
    with watch(model) as monitor:
        broken(model, model[3], monitor)
    assert monitor.explain()[0].incident.layer == "3"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_is_not_run_again(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=reentrant))

    def calls(enabled):
        torch.manual_seed(0)
        model, seen = Checkpointed(nn.Linear(8, 8), Logarithm(), nn.Linear(8, 1)), []
        model[1].register_forward_pre_hook(lambda *_: seen.append(1))
        with watch(model, enabled=enabled) as monitor:
            broken(model, model[1], monitor)
        assert {one.operation for one in monitor.explain()} <= {None, "CheckpointFunctionBackward"}
        return len(seen)

    assert calls(True) == calls(False)


@pytest.mark.parametrize(("fused", "operation"), [(False, ["DivBackward0"]), (True, [])])
def test_on_a_device_it_is_found_only_where_protection_waits_anyway(monkeypatch, fused, operation):
    device, model = fake_device(monkeypatch), nn.Sequential(nn.Linear(8, 8), Division(), nn.Linear(8, 1))
    with watch(model, protect="skip") as monitor:
        broken(model, model[1], monitor, fused=fused)
    assert [one.operation for one in monitor.explain()] == operation
    assert not (fused and device.waits)


def test_the_search_changes_no_bit():
    def weights(enabled):
        with watch(model := net(), enabled=enabled) as monitor:
            x, y = dataset().tensors
            fit(model, monitor, zip(x.split(8), y.split(8), strict=True), every=10**6)
        return torch.cat([one.grad.flatten() for one in model.parameters()] + [torch.rand(1)])

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0, equal_nan=True)


def test_a_nan_that_is_born_in_the_backward_pass_of_the_loss_blames_no_layer():
    model, site = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 2)), Division()
    with watch(model) as monitor:
        broken(model, site, monitor, lambda out: (out.square().sum() * site.margin).sqrt())
    told = monitor.explain()[0]
    assert (told.operation, told.incident.layer, told.first_layer) == ("SqrtBackward0", None, None)


def test_an_operation_that_fails_in_step_after_step_is_printed_once():
    model, site = torch.nn.Linear(8, 2), Division()
    with watch(model, protect="skip") as monitor:
        broken(
            model,
            site,
            monitor,
            lambda out: (out * 0).log().sum() if monitor.get_stats()["step"] in (4, 5, 6) else out.sum(),
        )
    text = str(monitor.explain())
    assert (len(monitor.explain()), text.count("Likely cause")) == (3, 1)
    assert "Also at step  6, 7" in text
