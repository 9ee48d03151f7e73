"""Activations of compiled blocks, and of a model that is compiled whole."""

import copy
import io

import pytest
import torch
from torch import nn

from tests.support.training import counting_backend, serve
from tests.support.web import scrape

pytestmark = pytest.mark.extended


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)

    def forward(self, x):
        return 1.5 * x + self.drop(self.norm(self.inner(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.blocks(x.mul_(2)))  # it changes its input


def compile_blocks(model, **options):
    for number, block in enumerate(model.blocks):
        model.blocks[number] = torch.compile(block, **options)


WAYS = {
    "wrapped blocks": compile_blocks,
    "blocks in place": lambda model, **options: [block.compile(**options) for block in model.blocks] and None,
    "wrapped whole": torch.compile,
    "whole in place": nn.Module.compile,
}


def train(way=None, first=False, autocast=False, after_step=lambda model: None, **settings):
    """Gives the weights and buffers, the number of graphs, the last scrape and each eager module's last RMS."""
    (backend, graphs, _), model, true = counting_backend(), Net(), {}
    monitor = serve(model, activations_every=2, **settings) if first else None
    called = None if way is None else WAYS[way](model, backend=backend, fullgraph=True)
    called = model if called is None else called
    for name, module in model.named_modules() if way is None else ():
        module.register_forward_hook(
            lambda _, __, out, name=name: true.update({name: out.double().square().mean().sqrt().item()})
        )
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with monitor or serve(model, activations_every=2, **settings) as monitor:
        for _ in range(7):
            with torch.autocast("cpu", enabled=autocast):
                loss = called(torch.randn(16, 8)).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss)
            after_step(model)
        monitor.get_stats()
        metrics = scrape(monitor.url) if monitor.url else None
    assert not any(type(vars(one).get("_compiled_call_impl")).__name__ == "_Tap" for one in called.modules())
    return [one.tolist() for one in model.state_dict().values()], len(graphs), metrics, true


def assert_harmless_and_true(way, layers, rel=1e-5, **options):
    true = train(enabled=False, autocast=options.get("autocast", False))[3]
    plain, watched = train(way, enabled=False, **options), train(way, **options)
    assert plain[1] > 0
    assert watched[:2] == plain[:2]
    metrics = watched[2]
    assert metrics.by("layer", "gradlens_layer_activation_rms") == pytest.approx(
        {one: true[one] for one in layers}, rel=rel
    )
    assert metrics.by("reason", "gradlens_collector_up", collector="activations") == (
        {"": 1} if layers else {"compiled": 0}
    )
    assert not any(metrics.by("component", "gradlens_errors_total").values())


@pytest.mark.parametrize("first", [False, True], ids=["compiled first", "watched first"])
@pytest.mark.parametrize("way", ["wrapped blocks", "blocks in place"])
def test_each_compiled_block_has_its_output_with_no_more_graphs(way, first):
    assert_harmless_and_true(way, ["blocks.0", "blocks.1"], first=first)


@pytest.mark.parametrize("way", ["wrapped whole", "whole in place"])
def test_a_model_compiled_whole_has_none_by_default(way):
    assert_harmless_and_true(way, [])


@pytest.mark.parametrize(
    ("way", "autocast"), [("wrapped whole", True), ("wrapped whole", False), ("whole in place", False)]
)
def test_the_eager_forward_gives_every_layer_and_leaves_no_trace(way, autocast):
    layers = ["head", *(f"blocks.{number}.{name}" for number in "01" for name in ("inner", "norm"))]
    assert_harmless_and_true(
        way, layers, 1e-2 if autocast else 1e-5, autocast=autocast, eager_activations=True
    )


@pytest.mark.parametrize("way", ["wrapped blocks", "blocks in place"])
def test_a_copy_or_a_file_made_before_a_sampled_step_holds_nothing_of_ours(way):
    def save(model):
        assert not any(vars(one).get("_compiled_call_impl") for one in copy.deepcopy(model).modules())
        if way == "blocks in place":  # a wrapper would hold this test's backend
            torch.save(model, file := io.BytesIO())
            assert b"gradlens" not in file.getvalue()

    train(way, after_step=save)
