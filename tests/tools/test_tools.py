"""The small tools, above all where torchfunc's go wrong."""

import copy
import json
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradlens_otel import tools
from tests.support.training import mlp, python


def in_place():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 4))


def test_layers_meet_every_criterion():
    model = nn.Sequential(OrderedDict(body=mlp(), head=nn.Linear(4, 2)))
    assert list(tools.layers(model)) == ["body.0", "body.1", "body.2", "body.3", "body.4", "head"]
    assert list(tools.layers(model, types=nn.Linear, indices=[-1, 1])) == ["body.2", "head"]
    assert list(tools.layers(model, names="body.*", types=[nn.ReLU])) == ["body.1", "body.3"]
    assert list(tools.layers(nn.DataParallel(model), depth=1)) == ["body", "head"]
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        tools.layers(model, names="haed")
    with pytest.raises(IndexError, match="no layer 6 among the 6"):
        tools.layers(model, indices=6)
    with pytest.raises(ValueError, match="No layer has"):
        tools.layers(model, types=nn.GRU)


@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8)])
def test_records_are_whole_copies_that_survive_in_place_operations(shape):
    model, x = in_place(), torch.randn(shape, requires_grad=True)
    kinds = ("input", "output", "input_gradient", "output_gradient")
    recorders = {kind: tools.Recorder(model, kind) for kind in kinds}
    for _ in range(2):
        model(x).square().sum().backward()
    for recorder in recorders.values():
        recorder.remove()
    first = model[0](x)
    second = first.relu()
    gradients = torch.autograd.grad(model[2](second).square().sum(), [x, first, second])
    for kind, layer, expected in [
        ("input", "1", ((first,), {})),
        ("output", "0", first),
        ("input_gradient", "0", ((gradients[0],), {})),
        ("input_gradient", "1", ((gradients[1],), {})),
        ("output_gradient", "0", gradients[1]),
        ("output_gradient", "1", gradients[2]),
    ]:
        torch.testing.assert_close(recorders[kind][layer], [expected] * 2)
    assert not recorders["output"]["0"][0].requires_grad


def test_keyword_arguments_and_dict_outputs():
    class Pair(nn.Module):
        def forward(self, x, *, scale):
            return {"scaled": x * scale, "mask": x > 0, "unused": x + 1}

    model, x = Pair(), torch.ones(2, requires_grad=True)
    with tools.Recorder(model, "input") as inputs, tools.Recorder(model, "output_gradient") as gradients:
        (model(x, scale=3)["scaled"] * 5).sum().backward()
    assert inputs["(root)"][0][1] == {"scale": 3}
    torch.testing.assert_close(
        gradients["(root)"], [{"scaled": torch.full((2,), 5.0), "mask": None, "unused": None}]
    )


def test_condition_reduction_and_saving(tmp_path):
    model = nn.Sequential(nn.Identity())
    with tools.Recorder(model, condition=lambda _, x: x > 1, reduction=torch.add) as recorder:
        for value in (1, 2, 3):
            model(torch.tensor(value))
    model(torch.tensor(9))
    recorder.save(tmp_path / "records")
    assert (torch.load(tmp_path / "records" / "0.pt"), recorder.bytes) == ([5], 8)


@pytest.mark.parametrize("reduction", [None, lambda kept, new: torch.cat([kept, new])])
def test_the_memory_cap(reduction, caplog):
    model = nn.Identity()
    recorder = tools.Recorder(model, max_bytes=100, reduction=reduction)
    for _ in range(5):
        model(torch.ones(10))
    assert (tools.sizeof(recorder), recorder.bytes, recorder.dropped, len(caplog.records)) == (80, 80, 3, 1)


def test_recomputation_is_not_recorded_twice():
    model = in_place()
    with tools.Recorder(model) as outputs, tools.Recorder(model, "output_gradient") as gradients:
        checkpoint(model, torch.randn(2, 8), use_reentrant=False).sum().backward()
    assert [len(records) for records in (*outputs.values(), *gradients.values())] == [1] * 6


def test_copies_and_files_of_a_recorded_model_are_free_of_the_recorder(tmp_path):
    model = in_place()
    with tools.Recorder(model) as recorder, tools.Recorder(model, "input"):
        copy.deepcopy(model)(torch.ones(8))
        torch.save(model, tmp_path / "model.pt")
    done = python(f"""
        import sys, torch
        print(torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)(torch.ones(8)).tolist())
        print("gradlens_otel" in sys.modules)
    """)
    assert (recorder.bytes, done.stdout) == (0, f"{model(torch.ones(8)).tolist()}\nFalse\n")


def test_an_attached_hook_may_replace_a_value_until_it_is_removed():
    model, x = mlp(), torch.randn(2, 8)
    with tools.attach(model, lambda name, module, output: output * 0, names="4"):
        assert not model(x).any()
    assert model(x).all()
    with pytest.raises(ValueError, match="Did you mean 'output'"):
        tools.attach(model, print, "outputs")


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("value", [7, 2**63 + 1])
def test_seed_as_a_call_a_context_and_a_decorator(value):
    tools.seed(value)
    seeded = draws()
    tools.seed(1)
    expected = [draws() for _ in range(3)]
    tools.seed(1)
    outside = [draws()]
    with tools.seed(value, deterministic=True):
        assert (draws(), torch.backends.cudnn.deterministic) == (seeded, True)
    decorated = tools.seed(value)(draws)
    outside.append(draws())
    assert [decorated(), decorated()] == [seeded, seeded]
    assert ([*outside, draws()], torch.backends.cudnn.deterministic) == (expected, False)


def test_the_timer_waits_for_the_device_before_each_reading(monkeypatch):
    now, queued = [0], []
    monkeypatch.setattr(
        torch.cuda, "synchronize", lambda _: now.append(now[-1] + sum(queued)) or queued.clear()
    )
    queued.append(100)
    with tools.Timer("cuda", clock=lambda: now[-1]) as timer:
        queued.append(2)
        timer.lap()
        queued.append(3)
        timer.lap()
    timer(queued.append)(7)
    assert (timer.laps, timer.elapsed) == ([2, 3, 7], 5)


def test_sizeof_counts_tied_tensors_once():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)).bfloat16()
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.zeros(3))
    assert tools.sizeof(model) == tools.sizeof(model.state_dict()) == 80 + 12
    assert tools.sizeof(torch.eye(100).to_sparse()) == 100 * (4 + 16)
    with pytest.raises(TypeError, match="no tensors in a str"):
        tools.sizeof("model")


def test_freeze_and_unfreeze():
    model = in_place()
    model(torch.ones(8)).sum().backward()
    assert tools.freeze(model, ["0", "*.bias"]) == ["0.weight", "0.bias", "2.bias"]
    assert [one.grad is not None for one in model.parameters()] == [False, False, True, False]
    tools.unfreeze(model, "0.weight")
    assert [one.requires_grad for one in model.parameters()] == [True, False, True, False]
    with pytest.raises(ValueError, match="No parameter is called"):
        tools.freeze(model, "*.gamma")


def test_device():
    model = in_place()
    with tools.on_device(model, "cpu"):
        assert tools.device(model) == torch.device("cpu")
    with pytest.raises(ValueError, match="could not come back"), tools.on_device(model, "meta"):
        pass
    model[2].to("meta")
    with pytest.raises(ValueError, match="on cpu and meta"):
        tools.device(model)


def test_snapshots_are_real_copies(tmp_path):
    model = nn.Linear(1, 1)
    snapshots = tools.Snapshots(model, keep=2)
    for value in (1, 2, 3):
        nn.init.constant_(model.weight, value)
        snapshots.take()
    snapshots.restore(0)
    snapshots.save(tmp_path)
    assert [torch.load(tmp_path / f"{index}.pt")["weight"].item() for index in (0, 1)] == [2, 3]
    assert (model.weight.item(), snapshots.pop()["weight"].item(), len(snapshots)) == (2, 3, 1)


def test_training_on_from_an_optimizers_snapshot_leaves_it_alone():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    snapshots = tools.Snapshots(optimizer)
    model(torch.ones(1)).backward()
    optimizer.step()
    snapshots.take()
    snapshots.restore()
    optimizer.step()
    assert snapshots[0]["state"][0]["step"] == 1


def test_the_environment_is_plain_values():
    assert json.loads(json.dumps(tools.environment()))["torch"] == torch.__version__
