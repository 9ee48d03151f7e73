"""Deep statistics and the audit, against numpy."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlens_otel as gl
from gradlens_otel.config import SettingError
from tests.support.stored import stored
from tests.support.training import mlp, train, watch


def reference(tensor, channel, positions=False):
    values = tensor.detach().double().numpy()
    signs = np.sign(values)
    found = {"mean": values.mean(), "std": values.std(), "min": values.min(), "max": values.max()}
    found |= {f"p{share:02d}": np.percentile(values, share) for share in (5, 25, 50, 75, 95)}
    found |= {"rms": np.sqrt(np.mean(values**2)), "zero_share": np.mean(values == 0)}
    found["sign_balance"] = signs.sum() / np.abs(signs).sum()
    found["dead_channels"] = np.mean([not one.any() for one in np.moveaxis(values, channel, 0)])
    if positions:
        found["dead_positions"] = np.mean(~values.any(axis=(0, channel)))
    return found


def statistics(monitor, kind, layer):
    found = monitor.get_stats()["statistics"]
    prefix = f"{kind}."
    return {
        name.removeprefix(prefix): one[layer]
        for name, one in found.items()
        if name.startswith(prefix) and layer in one
    }


@pytest.mark.parametrize("scale", [None, 1024.0])
@pytest.mark.parametrize("convolution", [False, True])
def test_every_kind_matches_numpy_despite_in_place_relu_scaling_and_clipping(convolution, scale):
    gc.collect()  # beside an earlier test's scaler, the first step's scale is unsure and its figures left out
    torch.manual_seed(0)
    make = (lambda a, b: nn.Conv1d(a, b, 1)) if convolution else nn.Linear
    model, channel = nn.Sequential(make(6, 8), nn.ReLU(inplace=True), make(8, 3)), 1 if convolution else 2
    model[0].bias.data[:2] = -100
    x = torch.randn(5, 6, 6)
    x.select(3 - channel, 0).zero_()
    twin = copy.deepcopy(model)
    (before := twin[0](x)).retain_grad()
    twin[2](after := before.relu()).square().mean().backward()

    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.5),
        torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale)),
    )
    with watch(model, deep=["0", "1"]) as monitor:
        loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        monitor.log(loss)
    for kind, layer, expected in (
        ("input", "0", reference(x, channel, True)),
        ("output", "0", reference(before, channel, True)),
        ("output", "1", reference(after, channel, True)),
        ("output_gradient", "0", reference(before.grad, channel, True)),
        ("weight", "0", reference(twin[0].weight, 0)),
        ("gradient", "0", reference(twin[0].weight.grad, 0)),
    ):
        assert statistics(monitor, kind, layer) == pytest.approx(expected, rel=1e-4, abs=1e-8), kind
    assert statistics(monitor, "output", "1")["dead_channels"] == 0.25
    assert statistics(monitor, "implicit_rate", "0")["p50"] == pytest.approx(
        0.5 * 0.01 / norm.item(), rel=1e-2
    )
    assert statistics(monitor, "input", "1") == statistics(monitor, "output", "2") == {}


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_extreme_sizes_keep_their_digits(size):
    model, x = nn.Linear(4, 4), torch.randn(9, 4) * size
    with watch(model, deep="*") as monitor:
        model(x).sum().backward()
        monitor.log(1.0)
    assert statistics(monitor, "input", "(root)") == pytest.approx(reference(x, 1), rel=1e-4, abs=0)


def test_a_users_statistic_adds_to_the_defaults_and_cannot_harm(tmp_path, caplog):
    model, plain = mlp(), mlp()
    with stored(model, tmp_path, deep_every=10) as monitor:

        @monitor.metric("weight")
        def total(weight):
            result = weight.sum()
            weight.zero_()
            return result

        monitor.metric("output")(lambda output: {"rows": len(output), "mean": 7.0})
        monitor.metric("gradient")(lambda gradient: gradient)
        first = model[2].weight.sum().item()
        torch.manual_seed(1)
        train(model, monitor, 25)
        pickle.dumps(model)
    torch.manual_seed(1)
    train(plain, watch(plain, enabled=False), 25)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    run = gl.open_run(monitor.directory)
    assert run.frame("weight.total").index.tolist() == [1, 11, 21]
    assert run.frame("weight.total")["2"][1] == pytest.approx(first)
    assert run.layers("output.rows").values.tolist() == [[32] * 5] * 3
    assert {"output.mean", "output.user_mean", "gradient.rms"} <= set(run.figures)
    assert caplog.text.count("must be one number") == 1
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_are_measured(reentrant):
    model, x = mlp(), torch.randn(4, 8, requires_grad=True)
    with watch(model, deep="4") as monitor:
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
        monitor.log(1.0)
    assert statistics(monitor, "output_gradient", "4")["mean"] == 1


def test_a_compiled_model_gives_weights_and_gradients_in_one_graph():
    graphs, model = [], mlp()
    compiled = torch.compile(
        model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    with watch(compiled, deep="*", deep_every=2) as monitor:
        train(compiled, monitor, 8)
    assert len(graphs) == 1
    assert {name.partition(".")[0] for name in monitor.get_stats()["statistics"]} == {
        "weight",
        "gradient",
        "implicit_rate",
    }


def test_wrong_requests_are_refused():
    with pytest.raises(SettingError, match=r"no layer matches 'heda'\. Did you mean 'head'"):
        watch({"head": nn.Linear(2, 2)}, deep="heda")
    with watch(mlp()) as monitor, pytest.raises(ValueError, match="output_gradient"):
        monitor.metric("grad")


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_the_audit_tells_dead_units_from_rare_ones(activation):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(3, 8, 1), activation(), nn.Dropout(0.9), nn.Conv1d(8, 2, 1), nn.BatchNorm1d(2)
    )
    model[0].bias.data[[1, 5, 6]] = -20
    model[0].weight.data[6] = 1
    model[4].eval()
    batches = [(torch.randn(4, 3, 5), None) for _ in range(50)]
    batches[-1][0][0, :, 2] = 7  # the one input to which unit 6 answers
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = gl.audit_dead_units(model, batches)
    assert {layer: (units.dead, units.rows, units.dead_share) for layer, units in found.items()} == {
        "3": ((1, 5), 1000, 0.25)
    }
    fired = torch.cat([model[:2](x) for x, _ in batches]) != 0
    assert found["3"].firing_rates == pytest.approx(fired.double().mean((0, 2)).numpy())
    assert found["3"].position_rates == pytest.approx(fired.double().mean((0, 1)).numpy())
    assert [module.training for module in model] == [True] * 4 + [False]
    assert all(
        map(torch.equal, [*state.values(), random], [*model.state_dict().values(), torch.get_rng_state()])
    )


def test_the_audit_sees_into_torchs_encoder_layer():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model.linear1.bias.data[:4] = -50
    assert gl.audit_dead_units(model, [{"src": torch.randn(50, 9, 8)}])["linear2"].dead == (0, 1, 2, 3)
    with pytest.raises(ValueError, match="no batches"):
        gl.audit_dead_units(model, [])
