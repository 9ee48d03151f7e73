"""Live loops of other kinds: what is found, what is logged, and the mistakes that a loop can prove."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F

import gradlens_otel as gl
from benchmarks.detection.kinds import outcomes
from benchmarks.detection.kinds.trial import update
from tests.support.device import fake_device
from tests.support.training import loss_of, mlp, serve, train, watch
from tests.support.web import scrape


def labelled(model):
    x = torch.randn(32, 8)
    return F.cross_entropy(model(x), x[:, :4].argmax(1))


def policy_gradient(model):
    choice = Categorical(logits=model(torch.randn(32, 8)))
    return -(choice.log_prob(choice.sample()) * torch.randn(32)).mean()


def clipped_ratio(model):
    ratio, gain = (model(torch.randn(32, 8)).square().sum(1) / -2).exp(), torch.randn(32)
    return torch.max(-gain * ratio, -gain * ratio.clamp(0.8, 1.2)).mean()


def q_error(model):
    return F.smooth_l1_loss(model(torch.randn(32, 8)).gather(1, torch.randint(4, (32, 1))), torch.ones(32, 1))


def kind_of(monitor):
    monitor.get_stats()
    return scrape(monitor.url).find("gradlens_run_info")[0].labels["training"]


@pytest.mark.parametrize(
    ("loss", "settings", "kind"),
    [
        (labelled, {}, "supervised"),
        (loss_of, {}, "supervised"),
        (policy_gradient, {}, "reinforcement"),
        (clipped_ratio, {}, "reinforcement"),
        (q_error, {}, "reinforcement"),
        (q_error, {"training": "supervised"}, "supervised"),
    ],
)
def test_the_loss_shows_the_kind_and_two_optimizers_of_one_loss_do_not(loss, settings, kind):
    model = mlp()
    first, rest = torch.optim.SGD(model[0].parameters(), 0.01), torch.optim.Adam(model[1:].parameters())
    with serve(model, **settings) as monitor:
        for _ in range(4):
            first.zero_grad()
            value = update(rest, loss(model))
            first.step()
            monitor.log(value)
        assert kind_of(monitor) == kind


@pytest.mark.parametrize("watched", ["maker", "judge", "maker judge"])
def test_networks_that_take_turns_are_adversarial_whichever_is_watched(watched):
    nets = {"maker": nn.Linear(4, 8), "judge": mlp()}
    makes, judges = (torch.optim.Adam(one.parameters()) for one in nets.values())
    with serve({name: nets[name] for name in watched.split()}) as monitor:
        for _ in range(60):
            fake = nets["maker"](torch.randn(16, 4))
            judged = update(judges, nets["judge"](fake.detach()).mean() + loss_of(nets["judge"]))
            made = update(makes, -nets["judge"](fake).mean())
            monitor.log((made if watched == "maker" else judged).item())
        assert (kind_of(monitor), [one for one in monitor.incidents() if one.severity != "info"]) == (
            "adversarial",
            [],
        )


def test_an_unrelated_model_that_trains_beside_is_no_adversary():
    model, other = mlp(), mlp(1)
    ours, theirs = torch.optim.Adam(model.parameters()), torch.optim.Adam(other.parameters())
    with serve(model) as monitor:
        for _ in range(15):
            update(theirs, loss_of(other))
            monitor.log(update(ours, loss_of(model)))
        assert kind_of(monitor) == "supervised"


@pytest.mark.parametrize("device", [False, True], ids=["host", "device"])
def test_named_losses_and_metrics_between_steps_are_exported_and_stored(tmp_path, monkeypatch, device):
    model = mlp()
    if device:
        fake_device(monkeypatch)
    with serve(model, store=True, directory=tmp_path) as monitor:
        monitor.log_metrics({"eval_loss": 9.0})
        for step in range(1, 6):
            loss_of(model).backward()
            monitor.log({"box": torch.tensor(float(step)), "class": 0.5})
        monitor.log_metrics({"eval_loss": torch.tensor(7.0), "words": "no number"})
        stats, seen = monitor.get_stats(), scrape(monitor.url)
    assert (stats["step"], stats["loss"], seen.value("gradlens_steps_total")) == (5, 5.5, 5)
    assert seen.by("name", "gradlens_custom") == {"eval_loss": 7, "loss/box": 5, "loss/class": 0.5}
    assert seen.by("name", "gradlens_objective") == {"eval_loss": 7}
    assert seen.value("gradlens_gradient_norm") == pytest.approx(stats["global_grad_norm"])
    assert len(seen.find("gradlens_layer_gradient_norm")) == 3
    steps = gl.open_run(monitor.directory).steps()
    held = {
        s: one for s, one in zip(steps["step"], steps["metric.eval_loss"], strict=True) if math.isfinite(one)
    }
    assert (held, [one for one in steps["metric.loss/box"] if one > 0]) == ({1: 9, 5: 7}, [1, 2, 3, 4, 5])


def test_nan_in_one_named_loss_is_not_hidden_by_the_total():
    with watch(mlp()) as monitor:
        for _ in range(4):
            monitor.log({"total": 1.0, "critic": math.nan})
    assert [(one.kind, one.severity) for one in monitor.incidents()] == [("nonfinite", "critical")]


def test_a_limit_on_a_metric_that_never_comes_is_told(caplog):
    with watch(model := mlp(), limits={"KL": {"above": 1}}) as monitor:
        train(model, monitor, 3, metrics={"kl": 2.0})
    assert "no metric called 'KL'" in caplog.text


def mistakes(
    model, steps=50, parameters=None, rate=1e-3, clears=True, every=1, after=lambda step: None, net=None
):
    optimizer = torch.optim.Adam(parameters or model.parameters(), rate)
    with watch(model) as monitor:
        for step in range(1, steps + 1):
            x = torch.randn(32, 8, requires_grad=True)
            (loss := F.cross_entropy((net or model)(x), x[:, :4].argmax(1))).backward()
            if step % every == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                if clears:
                    optimizer.zero_grad(set_to_none=False)
            after(step)
            monitor.log(loss)
    return [one for one in monitor.explain() if one.incident.kind in ("setup_mistake", "not_learning")]


def regularised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 4))


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("nothing_trainable", lambda model: {"model": model.requires_grad_(False)}),
        ("left_in_eval", lambda model: {"model": model.eval()}),
        (
            "left_in_eval",
            lambda model: {"model": model, "steps": 80, "after": lambda step: model.train(step < 60)},
        ),
        ("gradients_not_cleared", lambda model: {"model": model, "clears": False}),
        ("not_in_optimizer", lambda model: {"model": model, "parameters": model[1:].parameters()}),
        ("not_in_optimizer", lambda model: {"model": model, "parameters": regularised().parameters()}),
        ("tiny_updates", lambda model: {"model": model, "rate": 1e-8, "steps": 500}),
    ],
)
def test_a_mistake_is_told_early_with_the_line_of_the_step(cause, arguments):
    found = mistakes(**arguments(regularised()))[0]
    assert (found.incident.kind, found.cause) == ("setup_mistake", cause)
    assert "test_kinds.py:" in found.incident.message


def test_frozen_layers_accumulation_and_evaluation_before_log_are_no_mistakes():
    model = regularised()
    model[1].eval().requires_grad_(False)
    model[0].requires_grad_(False)
    assert mistakes(model, 250, every=4) == []
    model = regularised()
    assert mistakes(model, 250, net=lambda x: model.train()(x), after=lambda _: model.eval()) == []


@pytest.mark.parametrize("detached", [True, False])
def test_a_copy_that_follows_the_network_is_no_mistake(detached):
    online = mlp()
    model = nn.ModuleDict({"a": online, "b": copy.deepcopy(online)})

    def both(x):
        return online(x) + 0.01 * (model.b(x).detach() if detached else model.b(x))

    assert mistakes(model, 450, online.parameters(), net=both) == []


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["vae", "density", "wgan_gp", "actor_critic", "dqn"])
def test_a_real_run_is_quiet_and_its_fault_pages(kind):
    (calm,), (faulty,) = outcomes(kind, range(1, 2), healthy=True), outcomes(kind, range(2, 3), healthy=False)
    assert (calm.incidents, faulty.is_caught("critical")) == ([], True)


@pytest.mark.parametrize("name", ["val_return", "reward", "critic_score", "d_loss"])
@pytest.mark.parametrize("loss", [labelled, loss_of])
def test_a_name_never_outvotes_the_loss(loss, name):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with serve(model) as monitor:
        for _ in range(4):
            monitor.log(update(optimizer, loss(model)), {name: 0.1})
        assert kind_of(monitor) == "supervised"


def test_a_jump_of_a_smaller_groups_rate_is_the_cause():
    model = mlp()
    model[1] = model[3] = nn.Identity()
    groups = [{"params": model[0].bias, "lr": 0.5}, {"params": model[1:].parameters(), "lr": 0.002}]
    optimizer = torch.optim.Adam(groups)
    model[0].weight.requires_grad_(False)
    with watch(model) as monitor:
        for step in range(1, 200):
            optimizer.param_groups[1]["lr"] = 0.45 if step >= 150 else 0.002
            monitor.log(update(optimizer, loss_of(model) + 0.1))
    told = monitor.explain()[0]
    assert told.cause == "learning_rate"
    assert "The learning rate of group 1 jumped from 0.002 to 0.45 at step 150." in told.evidence


@pytest.mark.parametrize(
    ("dtype", "rate", "cause"), [(torch.bfloat16, 3e-4, "rounded_away"), (torch.float32, 0, "tiny_updates")]
)
def test_a_still_layer_that_the_optimizer_holds_is_not_called_left_out(dtype, rate, cause):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64, bias=False), nn.Linear(64, 4)).to(dtype)
    groups = [{"params": model[1].weight, "lr": rate}, {"params": model[::2].parameters()}]
    optimizer = torch.optim.Adam(groups, 3e-4)
    with watch(model, activations_every=10) as monitor:
        train_steps = (loss_of(model, dtype=dtype) for _ in range(150))
        for loss in train_steps:
            monitor.log(update(optimizer, loss))
    assert (model[1].weight == 1).all()
    assert [(one.cause, one.incident.layer) for one in monitor.explain()] == [(cause, "1")]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("bad", [False, True])
def test_a_gradient_that_is_thrown_away_is_news_only_if_it_was_not_finite(bad, on_device, monkeypatch):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if on_device:
        fake_device(monkeypatch)
    with watch(model) as monitor:
        train(model, monitor, 30, optimizer)
        for _ in range(4):  # one window of accumulation, and so one skip
            (loss_of(model) * (math.nan if bad else 1e6)).backward()
        optimizer.zero_grad()
        train(model, monitor, 30, optimizer)
    found = [(one.kind, one.severity, one.step) for one in monitor.incidents()]
    assert found == [("nonfinite", "warning", 31)] * bad
