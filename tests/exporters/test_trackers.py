"""Our figures in the user's own run, read back with each tracker's own reader."""

import json
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradlens_otel as gl
from tests.support.training import mlp, python, watch

TRAIN = """
import json, time, torch
from tests.support.training import float64_norms, loss_of, mlp, watch

def train(tracker, log):
    model, truth = mlp(), {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    with watch(model, trackers=[tracker]) as monitor:
        for step in range(1, 81):
            if step == 78:
                model[2].weight.data[0] = torch.nan
            (loss := loss_of(model) * (50 if step == 37 else 1)).backward()
            truth[step] = loss.item(), sum(norm**2 for norm in float64_norms(model).values()) ** 0.5
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss, samples=32)
            log(step)
            time.sleep(0.04)
    return truth
"""


def trained(tmp_path, script, **environ):
    """What the script prints last: the true figures, ours as steps and values, the user's own steps, and texts."""
    done = python(f"import os; os.chdir({str(tmp_path)!r})\n{TRAIN}\n{script}", HOME=str(tmp_path), **environ)
    assert done.returncode == 0, done.stderr
    assert "gradlens-otel: nothing" not in done.stderr and "failed" not in done.stderr, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def holds(truth, ours, theirs, texts):
    assert theirs == list(range(1, 81))
    for name, place in (("loss", 0), ("loss_max", 0), ("grad_norm", 1), ("grad_norm_max", 1)):
        points = {step: value for step, value in ours[f"gradlens/{name}"] if step < 78}
        assert 0 < len(points) < 40
        assert points == pytest.approx({step: truth[str(step)][place] for step in points}, rel=1e-5)
        assert 37 in points or not name.endswith("_max")
    assert {
        "gradlens/gradient_norm/2",
        "gradlens/weight_norm/0",
        "gradlens/samples_per_second",
    } <= ours.keys()
    assert any("NaN or infinity from step 78" in text for text in texts)


def test_tensorboard(tmp_path):
    script = """
from torch.utils.tensorboard import SummaryWriter
with SummaryWriter("logs") as writer:
    print(json.dumps(train("tensorboard", lambda step: writer.add_scalar("mine", 0, step))))"""
    truth, events = trained(tmp_path, script), EventAccumulator(str(tmp_path / "logs")).Reload()
    ours = {tag: [(one.step, one.value) for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    texts = [str(one.tensor_proto) for tag in events.Tags()["tensors"] for one in events.Tensors(tag)]
    holds(truth, ours, [step for step, _ in ours["mine"]], texts)
    assert len(list((tmp_path / "logs").iterdir())) == 1


@pytest.mark.extended
def test_mlflow(tmp_path):
    script = """
import mlflow
with mlflow.start_run() as run:
    truth = train("mlflow", lambda step: mlflow.log_metric("mine", 0, step))
    assert mlflow.active_run().info.run_id == run.info.run_id
client = mlflow.MlflowClient()
(found,) = client.search_runs([run.info.experiment_id])
ours = {name: [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, name)] for name in found.data.metrics}
print(json.dumps([truth, ours, [step for step, _ in ours["mine"]], list(found.data.tags.values())]))"""
    local = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    holds(*trained(tmp_path, script, MLFLOW_DISABLE_TELEMETRY="true", **local))


@pytest.mark.extended
@pytest.mark.parametrize("how", ["", pytest.param(", step=10 * step", marks=pytest.mark.slow)])
def test_wandb(tmp_path, how):
    script = f"""
import glob, wandb
from wandb.proto.wandb_internal_pb2 import Record
with wandb.init(mode="offline", settings=wandb.Settings(silent=True, x_disable_stats=True)) as run:
    truth = train("wandb", lambda step: run.log({{"mine": step}}{how}))
content, records, whole, at = open(glob.glob("wandb/offline*/*.wandb")[0], "rb").read(), [], b"", 7
while at + 7 <= len(content):  # LevelDB's log format
    at += 32768 - at % 32768 if 32768 - at % 32768 < 7 else 0
    size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
    whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
    if kind in (1, 4):
        records.append(Record.FromString(whole))
        whole = b""
rows = [{{one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in record.history.item}} for record in records]
axes, ours = {{record.metric.name: record.metric.step_metric for record in records}}, {{}}
for row in rows:
    for name in filter(axes.get, row):
        ours.setdefault(name, []).append((row[axes[name]], row[name]))
theirs = [row["_step"] / 10 if {bool(how)} else row["_step"] + 1 for row in rows if "mine" in row]
print(json.dumps([truth, ours, theirs, [record.alert.text for record in records]]))"""
    holds(*trained(tmp_path, script, WANDB_ERROR_REPORTING="false"))


def test_a_tracker_that_hangs_holds_up_neither_the_steps_nor_the_end(tmp_path, monkeypatch):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(tmp_path)) as writer:
        stuck = []
        monkeypatch.setattr(writer, "add_scalar", lambda *_: stuck or stuck.append(1) or time.sleep(8))
        with watch(mlp(), trackers="TensorBoard") as monitor:
            while not stuck:
                monitor.log(1.0)
                time.sleep(0.01)
            for _ in range(3000):
                monitor.log(torch.tensor(2.0))
            assert monitor.get_stats()["step"] > 3000
        assert monitor._session.health.guard("tensorboard").errors == 1  # it was given up on


def test_a_tracker_with_no_run_is_told_of_and_an_unknown_one_refused(caplog):
    with watch(mlp(), trackers=["wandb"]) as monitor:
        monitor.log(1.0)
    assert "nothing was sent to wandb" in caplog.text
    with pytest.raises(gl.SettingError, match="Did you mean 'wandb'"):
        watch(mlp(), trackers=["w&b"])
