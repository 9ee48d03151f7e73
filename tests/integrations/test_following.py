"""Steps, losses and runs of loops that never call the monitor."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from gradlens_otel.integrations import discovery, trials
from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from tests.support.process import torchs_state

pytestmark = pytest.mark.extended


class Process:
    """As under `run`, but for the optimizers that earlier tests have left about."""

    def __init__(self, directory, monkeypatch):
        self.made, self.loops = weakref.WeakSet(), []
        every = discovery.optimizers
        monkeypatch.setattr(discovery, "optimizers", lambda: [one for one in every() if one in self.made])
        monkeypatch.setattr("gradlens_otel.integrations.auto_instrumenter.instances", lambda _: [])
        self.instrumenter = AutoInstrumenter(
            {"serve": False, "directory": directory, "run": "job"}, self.loops.append
        )

    def optimizer(self, parameters):
        self.made.add(made := torch.optim.SGD(parameters, 0.01))
        return made

    def runs(self):
        self.instrumenter.close()
        folders = {loop.monitor.directory.name: loop.monitor.directory for loop in self.loops}
        return {name: gl.open_run(folder) for name, folder in folders.items()}

    def series(self, name, run="job"):
        """By step."""
        table = self.runs()[run].steps()
        pairs = zip(table["step"], table.get(name, ()), strict=False)
        return {int(step): float(value) for step, value in pairs if value == value}


@pytest.fixture
def process(tmp_path, monkeypatch):
    before = torchs_state()["patched"]
    yield (made := Process(tmp_path, monkeypatch))
    made.instrumenter.close()
    assert torchs_state()["patched"] == before


def loss_of(*modules):
    x = torch.randn(8, 4)
    for module in modules:
        x = module(x)
    return x.square().mean()


def update(optimizer, loss, scaler=None):
    optimizer.zero_grad()
    if scaler is None:
        loss.backward()
        optimizer.step()
    else:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss.item()


def train(process, model, steps, optimizer=None):
    optimizer = optimizer or process.optimizer(model.parameters())
    return [update(optimizer, loss_of(model)) for _ in range(steps)]


def numbered(values, first=1):
    return pytest.approx(dict(enumerate(values, first)))


@pytest.fixture
def gan(process):
    model = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    return model, *(process.optimizer(part.parameters()) for part in model.values())


@pytest.mark.parametrize(("critic_turns", "scaled"), [(1, False), (1, True), (3, False), (3, True)])
def test_each_turn_of_a_critic_is_a_step_and_the_losses_keep_apart(process, gan, critic_turns, scaled):
    model, for_generator, for_critic = gan
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**130 / 8) if scaled else None  # the first are skipped
    critic, generator = [], []
    for _ in range(6):
        critic += [update(for_critic, 9 * loss_of(model.critic), scaler) for _ in range(critic_turns)]
        generator.append(update(for_generator, loss_of(model.generator, model.critic), scaler))
    assert process.series("metric.loss/critic") == numbered(critic)
    assert max(process.series("loss")) == len(critic)
    assert list(process.series("metric.loss/generator").values()) == pytest.approx(generator)
    assert process.loops[0].monitor._session.live_detection.detection.training == "adversarial"


def test_losses_keep_apart_when_all_backward_passes_come_first(process, gan):
    model, *optimizers = gan
    losses = []
    for _ in range(3):
        model.zero_grad()
        losses.append([loss_of(model.critic), loss_of(model.generator)])
        for loss in losses[-1]:
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    for name, own in zip(("critic", "generator"), zip(*losses, strict=True), strict=True):
        assert process.series(f"metric.loss/{name}") == numbered(loss.item() for loss in own)


def test_one_loss_for_two_optimizers_has_no_name(process, gan):
    model, first, second = gan
    losses = []
    for _ in range(3):
        losses.append(update(first, loss_of(*model.values())))
        second.step()
    assert process.series("loss") == numbered(losses)
    assert not [name for name in process.runs()["job"].steps() if name.startswith("metric.")]


def test_two_that_trained_alone_and_then_alternate_make_one_step(process, gan):
    model, *optimizers = gan
    for part, optimizer in zip(model.values(), optimizers, strict=True):
        train(process, part, 5, optimizer)
    for _ in range(50):
        for part, optimizer in zip(model.values(), optimizers, strict=True):
            train(process, part, 1, optimizer)
    assert 60 <= max(process.series("loss")) <= 63


@pytest.mark.parametrize("way", ["a new model", "weights drawn again", "all made at the start"])
def test_each_trial_is_a_run(process, way):
    models = [nn.Linear(4, 2) for _ in range(3)]
    optimizers = [
        process.optimizer(one.parameters()) if way == "all made at the start" else None for one in models
    ]
    losses = []
    for model, optimizer in zip(models, optimizers, strict=True):
        if way == "weights drawn again":
            (model := models[0]).reset_parameters()
        losses.append(train(process, model, 25, optimizer))
    runs = process.runs()
    assert {name: run.state for name, run in runs.items()} == dict.fromkeys(
        ["job", "job-trial-2", "job-trial-3"], "finished"
    )
    for name, own in zip(runs, losses, strict=True):
        assert process.series("loss", name) == numbered(own)
        assert len(process.series("grad_norm", name)) >= 24


def test_a_trial_whose_first_steps_are_skipped_leaves_the_one_before_alone(process):
    for _ in range(2):
        optimizer = process.optimizer((model := nn.Linear(4, 2)).parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        losses = [update(optimizer, 99 * loss_of(model), scaler) for _ in range(12)]
    assert (len(process.series("loss")), process.series("loss", "job-trial-2")) == (12, numbered(losses))


def test_a_callback_can_stop_the_training(process):
    def stop(incident):
        raise gl.StopTraining

    optimizer = process.optimizer((model := nn.Linear(4, 2)).parameters())
    train(process, model, 1, optimizer)
    process.loops[0].monitor.on_incident(stop)
    model.bias.data.fill_(torch.nan)
    with pytest.raises(gl.StopTraining):
        train(process, model, 20, optimizer)


def test_a_trial_that_has_ended_is_let_go(process):
    train(process, model := nn.Linear(4, 2), 3)
    gone, model = weakref.ref(model), None
    train(process, nn.Linear(4, 2), 3)
    gc.collect()
    assert gone() is None


def test_a_new_optimizer_or_an_optimised_input_is_no_new_run(process):
    losses = train(process, model := nn.Linear(4, 2), 25)
    x = torch.randn(4, requires_grad=True)
    attack = process.optimizer([x])
    for _ in range(3):
        update(attack, 100 + model(x).sum())
    losses += train(process, model, 5)
    assert list(process.runs()) == ["job"]
    assert process.series("loss") == numbered(losses)


def test_a_model_that_is_trained_again_goes_on_with_its_run(process):
    model = nn.Linear(4, 2)
    optimizer = process.optimizer(model.parameters())
    losses = train(process, model, 25, optimizer)
    train(process, nn.Linear(4, 3), 25)
    losses += train(process, model, 5, optimizer)
    assert process.series("loss") == numbered(losses)


def test_a_rival_that_is_made_later_joins_the_run(process):
    first, second = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [process.optimizer(first.parameters())]
    train(process, first, 25, optimizers[0])
    optimizers.append(process.optimizer(second.parameters()))
    for _ in range(10):
        update(optimizers[1], loss_of(second))
        update(optimizers[0], loss_of(first, second))
    assert len(process.loops) == 3
    assert list(process.series("loss")) == list(range(26, 35))


def test_a_policy_and_its_values_that_take_long_turns_are_one_run(process, gan):
    model, for_policy, for_values = gan
    for _ in range(2):
        for _ in range(25):
            choice = torch.distributions.Categorical(logits=model.generator(torch.randn(8, 4)))
            update(for_policy, -(choice.log_prob(choice.sample()) * torch.randn(8)).mean())
        train(process, model.critic, 25, for_values)
    assert list(process.runs()) == ["job"]
    assert [len(process.series(f"metric.loss/{name}")) for name in model] == [50, 50]


def test_models_that_come_and_go_take_little_time(process, monkeypatch):
    monkeypatch.setattr(trials, "_FREE_SECONDS", 0.001)
    monkeypatch.setattr(trials, "_SHARE", 0)
    shared = nn.Linear(4, 2)
    for _ in range(30):
        train(process, copy.deepcopy(shared), 2)
    assert len(process.loops) == 2


@pytest.mark.parametrize("to_none", [True, False])
def test_updates_that_a_guard_skips_are_told_and_their_losses_stay_out(process, to_none):
    model, own = nn.Linear(4, 4), []
    optimizer = process.optimizer(model.parameters())
    for turn in range(40):
        loss = loss_of(model)
        (loss + (0 * model.weight.square().sum()).sqrt() if turn % 4 == 2 else loss).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()
            own.append(loss.item())
        optimizer.zero_grad(to_none)
    assert list(process.series("loss").values()) == pytest.approx(own)
    (found,) = process.runs()["job"].incidents()
    assert (found.kind, found.severity, len(own)) == ("nonfinite", "warning", 30)
    assert "skips its update" in found.message


def test_a_guard_that_skips_every_update_pages(process):
    model = nn.Linear(4, 4)
    optimizer = process.optimizer(model.parameters())
    for _ in range(8):
        (loss_of(model) * torch.nan).backward()
        optimizer.zero_grad()
    assert [(one.kind, one.severity) for one in process.runs()["job"].incidents()] == [
        ("nonfinite", "critical")
    ]


def test_clipping_each_micro_batch_loses_none_of_their_losses(process):
    model, own = nn.Linear(4, 4), []
    optimizer = process.optimizer(model.parameters())
    for _ in range(4):
        for loss in (losses := [loss_of(model) for _ in range(3)]):
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        own.append(sum(losses).item())
    assert list(process.series("loss").values()) == pytest.approx(own)


@pytest.mark.parametrize("way", ["hook", "dot", "sum", "gradient"])
def test_cached_gradients_give_the_scripts_own_loss(process, way):
    model, own = nn.Linear(4, 4), []
    optimizer = process.optimizer(model.parameters())

    def again(*_):
        with torch.enable_grad():
            for rows, cached in zip(x.chunk(2), outputs.grad.chunk(2), strict=True):
                if way == "gradient":
                    model(rows).backward(cached)
                else:
                    (
                        model(rows).flatten().dot(cached.flatten())
                        if way == "dot"
                        else (model(rows) * cached).sum()
                    ).backward()

    for _ in range(5):
        outputs = model(x := torch.randn(8, 4)).detach().requires_grad_()
        (loss := (outputs @ outputs.T).logsumexp(1).mean()).backward()
        if way == "hook":
            (outer := loss.detach().requires_grad_()).register_hook(again)
            outer.backward()
        else:
            again()
        optimizer.step()
        optimizer.zero_grad()
        own.append(loss.item())
    assert list(process.series("loss").values())[1:] == pytest.approx(own[1:])


def test_accelerates_loader_is_counted_as_it_hands_batches_out(process):
    from accelerate import Accelerator

    model = nn.Linear(4, 4)
    optimizer = process.optimizer(model.parameters())
    loader = Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(torch.randn(11, 4), 4))
    for _ in range(2):
        for x in loader:
            update(optimizer, model(x).square().mean())
    assert process.series("samples") == {2: 4, 3: 3, 4: 4, 5: 4, 6: 3}


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    return model, lambda: model(x := torch.randint(16, (2, 8)), labels=x).loss


@pytest.mark.parametrize(
    "make",
    [
        lambda: (model := nn.Linear(4, 4), lambda: loss_of(model)),
        lambda: (model := nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), lambda: loss_of(model)),
        language_model,
    ],
)
@pytest.mark.parametrize("steps", [3, 70])
def test_a_deleted_model_is_freed_at_once_and_the_next_is_followed(process, make, steps):
    model, loss = make()
    optimizer = process.optimizer(model.parameters())
    for _ in range(steps):
        update(optimizer, loss())
    held = [weakref.ref(one) for weight in model.parameters() for one in (weight, weight.grad)]
    del model, loss, optimizer
    gc.collect()
    assert [one() for one in held] == [None] * len(held)
    train(process, nn.Linear(4, 4), 5)
    runs = process.runs()
    assert {name: len(run.steps()["step"]) for name, run in runs.items()} == {"job": steps, "job-trial-2": 5}
    assert (runs["job"].state, runs["job"].incidents()) == ("finished", [])
