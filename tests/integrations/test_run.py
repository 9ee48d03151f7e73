"""gradlens-otel run, on scripts that do not know of it."""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

import gradlens_otel as gl
from tests.support.ranks import run_program, torchrun

RUN = [sys.executable, "-m", "gradlens_otel", "run", "--"]
HEAD = """
import copy, json, math, signal, sys, torch
from torch import nn
torch.manual_seed(0)
def net(): return nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
def loss_of(model): return model.head(model.body(torch.randn(8, 4))).square().mean()
def norm(*models): return math.hypot(*(p.grad.double().norm().item() for m in models for p in m.parameters()))
"""
ONE_STEP = """
model = net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loss_of(model).backward()
optimizer.step()
"""


def run(directory, script, *arguments, launcher=(sys.executable,), under=RUN, head=HEAD, **options):
    (directory / "train.py").write_text(head + textwrap.dedent(script))
    return run_program([*under, *launcher, "train.py", *arguments], directory, **options)


def test_finds_the_model_and_the_unscaled_loss_and_changes_nothing(tmp_path):
    script = """
        model = net()
        average = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        for step in range(12):
            total = 0
            for _ in range(2):
                loss = 100 * loss_of(model)
                scaler.scale(loss).backward()
                total += loss.item()
            expected = norm(model) / scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if step == 2:
                scaler.update(1024.0)
        print(json.dumps([total, expected, model.head.weight.tolist()]))
    """
    result, (metrics,) = run(tmp_path, script)
    loss, norm, _ = json.loads(result.stdout)
    assert (metrics.value("gradlens_steps_total"), metrics.value("gradlens_skipped_steps_total")) == (12, 3)
    assert metrics.value("gradlens_loss") == pytest.approx(loss, rel=1e-6)
    assert metrics.value("gradlens_gradient_norm") == pytest.approx(norm, rel=1e-5)
    assert set(metrics.by("layer", "gradlens_layer_gradient_norm")) == {"body", "head"}
    assert run(tmp_path, script, under=())[0].stdout == result.stdout


def test_two_models_and_optimizers_make_one_step(tmp_path):
    script = """
        actor, critic = net(), net()
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (actor, critic)]
        for _ in range(3):
            for model, optimizer in zip((actor, critic), optimizers):
                optimizer.zero_grad()
                loss_of(model).backward()
                optimizer.step()
        print(norm(actor, critic))
    """
    result, (metrics,) = run(tmp_path, script)
    assert metrics.value("gradlens_steps_total") == 3
    assert metrics.value("gradlens_gradient_norm") == pytest.approx(float(result.stdout), rel=1e-5)
    assert {"actor.body", "critic.head"} < set(metrics.by("layer", "gradlens_layer_gradient_norm"))


@pytest.mark.parametrize("wrap", ["nn.parallel.DistributedDataParallel(model)", "fully_shard(model)"])
def test_under_torchrun(wrap, tmp_path):
    script = f"""
        from tests.support.sharding import fully_shard
        torch.distributed.init_process_group("gloo")
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        model = {wrap}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(torch.distributed.get_rank())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        whole = [getattr(p.grad, "full_tensor", lambda: p.grad)() for p in model.parameters()]
        print(f"{{math.hypot(*(g.norm().item() for g in whole))}} ", end="")
    """
    result, ranks = run(tmp_path, script, launcher=torchrun(2))
    assert result.returncode == 0, result.stderr
    expected = [float(norm) for norm in result.stdout.split()]
    assert [metrics.value("gradlens_gradient_norm") for metrics in ranks] == pytest.approx(expected, rel=1e-5)
    assert set(ranks[0].by("layer", "gradlens_layer_gradient_norm")) == {"0", "1"}


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [("sys.exit(3)", 3, "failed"), ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, "stopped")],
)
def test_arguments_input_output_signals_and_status_pass_through(ending, status, state, tmp_path):
    script = f"{ONE_STEP}\nprint(sys.argv[1:], input(), flush=True)\n{ending}"
    result, (metrics,) = run(tmp_path, script, "--help", "a b", stdin="typed\n")
    assert (result.returncode, result.stdout) == (status, "['--help', 'a b'] typed\n")
    assert metrics.value("gradlens_run_state", state=state) == 1


def test_an_existing_sitecustomize_runs_and_a_process_without_torch_is_left_alone(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 1")
    script = (
        "import sys, sitecustomize; print(sitecustomize.MINE, {'torch', 'gradlens_otel'} & set(sys.modules))"
    )
    result, monitors = run(tmp_path, script, head="", PYTHONPATH=str(tmp_path / "site"))
    assert (result.stdout, result.stderr, monitors) == ("1 set()\n", "", [])


def test_a_backward_that_trains_nothing_is_left_alone(tmp_path):
    result, monitors = run(tmp_path, "loss_of(net()).backward()")
    assert (result.returncode, result.stderr, monitors) == (0, "", [])


@pytest.mark.parametrize("before", ["", ONE_STEP], ids=["from_the_start", "later"])
def test_a_script_that_watches_itself_is_not_watched_twice(before, tmp_path):
    script = f"""{before}
import gradlens_otel as gl
model = net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with gl.watch(model, run="mine") as monitor:
    for _ in range(3):
        loss_of(model).backward()
        optimizer.step()
        monitor.log(1.0)
    print(len(model.head.bias._post_accumulate_grad_hooks))
"""
    result, monitors = run(tmp_path, script)
    assert result.stdout == "1\n", result.stderr
    assert sorted(metrics.value("gradlens_steps_total") for metrics in monitors) == [1] * bool(before) + [3]


@pytest.mark.parametrize(
    ("command", "environ", "message"),
    [(["train.py"], {}, "run -- python train.py"), (["true"], {"GRADLENS_PORT": "high"}, "GRADLENS_PORT")],
)
def test_bad_input(command, environ, message, tmp_path):
    result, _ = run_program([*RUN, *command], tmp_path, **environ)
    assert result.returncode == 2
    assert message in result.stderr


def stored():
    (folder,) = Path(os.environ["GRADLENS_DIRECTORY"]).iterdir()
    return gl.open_run(folder)


def series(run, name):
    table = run.steps()
    return [(step, value) for step, value in zip(table["step"], table[name], strict=True) if value == value]


def test_scalars_for_tensorboard_and_saved_weights_are_taken_in(tmp_path):
    script = """
        import io, pickle
        from torch import save
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        old = copy.deepcopy(model.state_dict())
        for step in range(1, 5):
            loss_of(model).backward()
            optimizer.step()
            if step == 1:
                from torch.utils.tensorboard import SummaryWriter
                writer = SummaryWriter("board")
                save(model.state_dict(), "1.pt")
                continue
            for episode in range(2):
                writer.add_scalar("return", torch.tensor(step), step)
            writer.add_scalars(main_tag="loss", tag_scalar_dict={"val": 1 / step})
            with open(f"{step}.pt", "wb") as file:
                torch.save([{"epoch": 1, "net": model}, old, torch.randn(3)][step - 2], file)
        torch.save(model, io.BytesIO())
        torch.optim.SGD(net().parameters(), lr=0.1)
        writer.add_scalar("return", -1, 0)  # of the next trial
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    """
    result, _ = run(tmp_path, script)
    assert result.returncode == 0, result.stderr
    found = stored()
    assert [(one.step, Path(one.path).name) for one in found.checkpoints()] == [(1, "1.pt"), (2, "2.pt")]
    assert series(found, "metric.return") == [(step, step) for step in (2, 2, 3, 3, 4, 4)]
    assert series(found, "metric.loss/val") == [(step, pytest.approx(1 / step)) for step in (2, 3, 4)]


@pytest.mark.slow
def test_a_figure_for_several_trackers_counts_once(tmp_path):
    script = """
        import mlflow, tensorboardX, wandb
        from mlflow import log_metric
        wandb.init(mode="offline")
        log, writer = wandb.log, tensorboardX.SummaryWriter("board")
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 4):
            loss_of(model).backward()
            optimizer.step()
            log({"all": step, "eval": {"wandb": step}, "note": "text", "sizes": wandb.Histogram([1, 2])})
            log_metric("one", step)
            mlflow.log_metrics({"all": step, "batch": step})
            writer.add_scalar("all", step, step)
            writer.add_scalar("board", step, step)
    """
    offline = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    offline |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    result, _ = run(tmp_path, script, **offline)
    assert result.returncode == 0, result.stderr
    found = stored()
    names = [name for name in found.steps() if name.startswith("metric.")]
    assert {name: series(found, name) for name in names} == {
        f"metric.{name}": [(1, 1), (2, 2), (3, 3)] for name in ("all", "eval/wandb", "one", "batch", "board")
    }


def test_stable_baselines_with_three_optimizers(tmp_path):
    script = """
        from stable_baselines3 import SAC
        import gymnasium
        game = gymnasium.make("Pendulum-v1", max_episode_steps=10)
        small = {"policy_kwargs": {"net_arch": [8]}, "batch_size": 8, "learning_starts": 15}
        agent = SAC("MlpPolicy", game, seed=0, tensorboard_log="board", **small).learn(45, log_interval=1)
        agent.save("agent")
        last = agent.logger.name_to_value
        print(json.dumps([agent._n_updates, last["train/actor_loss"], last["train/critic_loss"]]))
    """
    result, (metrics,) = run(tmp_path, script)
    updates, *losses = json.loads(result.stdout)
    found = stored()
    for name, loss in zip(("actor", "critic"), losses, strict=True):
        assert series(found, f"metric.loss/{name}")[-1] == (updates, pytest.approx(loss))
    assert [step for step, _ in series(found, "metric.rollout/ep_rew_mean")] == [4, 14, 24]
    assert (metrics.value("gradlens_run_info", training="reinforcement"), found.checkpoints()) == (1, [])
