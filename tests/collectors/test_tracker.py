"""The loop's events, and the optimizer that the user names."""

import ast
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from gradlens_otel.loop.events import Subscriber
from tests.support.tools import ROOT
from tests.support.training import loss_of, mlp, serve, watch
from tests.support.web import scrape


def test_a_subscriber_hears_a_step_in_order():
    heard, model = [], mlp()
    events = [name for name in vars(Subscriber) if callable(getattr(Subscriber, name))]
    listener = type(
        "Listener", (Subscriber,), {name: lambda *_, name=name: heard.append(name) for name in events}
    )()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    instrumenter = AutoInstrumenter({"serve": False, "store": False, "protect": "skip"})
    try:
        instrumenter.start(model, [optimizer]).tracker.subscribe(listener)
        for x in DataLoader(torch.randn(8, 8), 4):
            model(x).sum().backward()
            optimizer.step()
    finally:
        instrumenter.close()
    step = "batch_arrived forward_begins losses_arrived backward_begins gradients_ready before_update after_update"
    assert heard == step.split() * 2


@pytest.mark.parametrize(("named", "rates"), [(False, {}), (True, {"0": 0.25})])
def test_a_named_optimizer_counts_though_it_holds_copies_of_the_weights(named, rates):
    model = mlp()
    optimizer = torch.optim.SGD([one.detach().clone().requires_grad_() for one in model.parameters()], 0.25)
    with serve(model, optimizer=optimizer if named else None) as monitor:
        (loss := loss_of(model)).backward()
        optimizer.step()
        monitor.log(loss)
        assert scrape(monitor.url).by("group", "gradlens_learning_rate") == rates


@pytest.mark.parametrize(("named", "kind"), [(False, "adversarial"), (True, "supervised")])
def test_no_other_optimizer_counts_beside_a_named_one(named, kind):
    model, probe = mlp(), torch.nn.Linear(8, 1)
    ours, other = (torch.optim.SGD(one.parameters(), 0.01) for one in (model, probe))
    with serve(model, optimizer=[ours] if named else None) as monitor:
        for _ in range(4):
            for module, optimizer in ((probe, other), (model, ours)):
                optimizer.zero_grad()
                (loss := loss_of(module)).backward()
                optimizer.step()
            monitor.log(loss.item())
        assert scrape(monitor.url).find("gradlens_run_info")[0].labels["training"] == kind


def test_what_is_no_optimizer_is_refused():
    with pytest.raises(TypeError, match="optimizer must be one of torch's, or a list, not a str"):
        watch(mlp(), optimizer="adam")


def test_no_two_classes_share_a_name():
    files = [file for folder in ("gradlens_otel", "exporters") for file in (ROOT / folder).rglob("*.py")]
    nodes = (node for file in files for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["GradlensCallback"]
