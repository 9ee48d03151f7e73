"""gradlens-otel run, on scripts that do not know of it."""

import json
import signal
import sys
import textwrap

import pytest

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
