"""A deep model's hooks are thinned once backward's order is steady. No figure may go wrong for it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradlens_otel.torch_access.hooks import backward
from gradlens_otel.torch_access.hooks.backward import THIN_AFTER
from tests.support.training import assert_norms, float64_norms, loss_of, mlp, train, watch


class Deep(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(64))
        self.spare, self.reentrant = nn.Linear(2, 2), reentrant

    def forward(self):
        x = torch.randn(4, 2, requires_grad=True)
        for layer in self.layers:
            x = x + 0.1 * (checkpoint(layer, x, use_reentrant=True) if self.reentrant else layer(x))
        return x.square().mean()


def step(model, monitor, *losses):
    for loss in losses:
        loss.backward()
    expected = float64_norms(model)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    torch.optim.SGD(model.parameters()).step()
    model.zero_grad()
    monitor.log(1.0)
    return expected


@pytest.fixture(params=[False, True], ids=["plain", "reentrant"])
def thinned(request):
    model = Deep(request.param)
    with watch(model) as monitor:
        for _ in range(THIN_AFTER + 3):
            assert_norms(monitor, step(model, monitor, model()))
        assert monitor._session.tracker.backward.thin
        yield model, monitor
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


def test_a_layer_that_was_never_used_is_read_at_once(thinned):
    model, monitor = thinned
    assert_norms(monitor, step(model, monitor, model(), model.spare(torch.ones(2)).sum()))


def test_freezing_all_but_the_last_layer_loses_no_step(thinned):
    model, monitor = thinned
    for layer in (-1, 20):
        model.requires_grad_(False).layers[layer].requires_grad_(True)
        assert_norms(monitor, step(model, monitor, model()))


def test_a_missed_backward_gives_no_stale_figure_and_is_the_last(thinned):
    model, monitor = thinned

    def lone():
        return model.layers[20](torch.ones(2)).sum()

    step(model, monitor, model(), lone())
    assert monitor.get_stats()["global_grad_norm"] is None
    for _ in range(THIN_AFTER + 3):
        step(model, monitor, model())
    assert_norms(monitor, step(model, monitor, model(), lone()))


@pytest.mark.parametrize("steps", [1, THIN_AFTER + 3])
def test_compiled_autograd_that_begins_later_breaks_no_graph_and_gives_no_stale_figure(steps, monkeypatch):
    from torch._dynamo import compiled_autograd

    monkeypatch.setattr(backward, "THIN_FROM", 1)
    enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
    model = mlp()
    with watch(model) as monitor:
        train(model, monitor, steps)
        torch.compiler.reset()
        with enable(torch.compile(backend="eager", fullgraph=True)):
            loss_of(model).backward()
        monitor.log(1.0)
    assert float64_norms(model)
    assert monitor.get_stats()["global_grad_norm"] is None
