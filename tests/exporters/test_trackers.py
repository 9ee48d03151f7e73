"""Our figures in the user's own run, read back with each tracker's own reader."""

import json
import random
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import urllib3
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradlens_otel as gl
from gradlens_otel.records import Layers, Sample, Update
from gradlens_otel_exporters.outputs.randomness import own_random
from tests.exporters.staged import EXPLOSION
from tests.support.tools import wait_for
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
    assert "failed, and training" not in done.stderr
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
        "gradlens/backward_seconds",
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
histories = {name: client.get_metric_history(run.info.run_id, name) for name in found.data.metrics}
ours = {name: [(one.step, one.value) for one in history] for name, history in histories.items()}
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
items = (record.history.item for record in records)
rows = [{{one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in row}} for row in items]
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
        monkeypatch.setattr(
            writer.file_writer, "add_summary", lambda *_: stuck or stuck.append(1) or time.sleep(8)
        )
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


def test_tensorboard_gets_few_events_and_no_flush_while_training_lasts(tmp_path, monkeypatch, start):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(tmp_path)) as writer:
        events, flushes = [], []
        monkeypatch.setattr(writer.file_writer.event_writer, "add_event", events.append)
        monkeypatch.setattr(writer.file_writer.event_writer, "flush", lambda: flushes.append(1))
        run = start(serve=False, trackers="tensorboard")
        layers = {"weight_norm": Layers.of({f"layer{number}": 1.0 for number in range(30)})}
        run.exporters.publish(Update([Sample(7, 0.5, wall_time=1.0, layers=layers)], []))
        wait_for(lambda: events)
        run.open(EXPLOSION)
        wait_for(lambda: len(events) > 1)
        assert ([len(event.summary.value) for event in events], flushes) == ([32, 1], [])
        run.close()
        assert flushes


def test_an_incident_that_a_tracker_did_not_take_is_sent_again(start, monkeypatch):
    tries = []

    def alert(title, *_):
        tries.append(title)
        if len(tries) == 1:
            raise ConnectionError

    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(run=SimpleNamespace(id="a", step=0, alert=alert))
    )
    run = start(serve=False, trackers="wandb")
    run.open(EXPLOSION)
    wait_for(lambda: tries)
    run.open(replace(EXPLOSION, resolved_step=90))
    run.close()
    assert [title.split()[-1] for title in tries] == ["critical", "critical", "ended"]


@pytest.mark.extended
def test_wandb_in_shared_mode_gets_figures_and_every_stage_of_an_incident(tmp_path):
    """The mode needs a server, so an offline run is given its setting and its refusal to tell the step."""
    script = """
import wandb
from wandb.sdk.interface.interface import InterfaceBase
alerts, rows, log = [], [], wandb.Run.log
InterfaceBase.publish_alert = lambda _, *alert: alerts.append(alert)
wandb.Run.log = lambda run, row, **options: rows.append(list(row)) or log(run, row, **options)
with wandb.init(mode="offline", settings=wandb.Settings(silent=True, x_disable_stats=True)) as run:
    real, shared = (wandb.Run.step, wandb.Run.settings), run.settings.model_copy(update={"mode": "shared"})
    wandb.Run.step, wandb.Run.settings = property(lambda _: 1 / 0), shared
    with watch(mlp(), trackers=["wandb"]) as monitor:
        while "ERROR" not in str(alerts):
            monitor.log(1.0 if sum("gradlens/loss" in row for row in rows) < 2 else float("nan"))
            run.log({"mine": 0})
            time.sleep(0.3)
    wandb.Run.step, wandb.Run.settings = real
print(json.dumps(alerts))"""
    titles, _, levels, waits = zip(*trained(tmp_path, script, WANDB_ERROR_REPORTING="false"), strict=True)
    assert (levels[-1], len(set(titles)), max(waits)) == ("ERROR", len(titles), 1)


def test_a_librarys_jitter_is_diverted_for_our_block_alone():
    from opentelemetry.sdk.metrics._internal.exemplar import exemplar_reservoir

    def jitter():
        retry = urllib3.Retry(9, backoff_jitter=1).increment().increment()
        return retry.get_backoff_time(), exemplar_reservoir.randrange(10**9)

    random.seed(0)
    alone, drawn = random.Random(0), []
    with own_random():
        jitter()
        (users := threading.Thread(target=lambda: drawn.append(jitter()))).start()
        users.join()
    assert [*drawn, jitter()] == [(alone.random(), alone.randrange(10**9)) for _ in range(2)]


@pytest.mark.extended
def test_mlflows_retries_leave_the_users_generators_alone(tmp_path, receiver):
    receiver.statuses = [503, 503]
    script = f"""
import mlflow, numpy, random
from types import SimpleNamespace
from tests.exporters.staged import EXPLOSION, StagedRun
from tests.support.tools import wait_for
mlflow.set_tracking_uri({receiver.url!r})
mlflow.tracking.fluent._active_run_stack.get().append(SimpleNamespace(info=SimpleNamespace(run_id="a" * 32)))
states = lambda: repr((random.getstate(), numpy.random.get_state()[1:3], torch.get_rng_state().tolist()))
before, run = states(), StagedRun(serve=False, trackers="mlflow")
run.open(EXPLOSION)
wait_for(lambda: not list(run.exporters._outputs.values())[0]._changes or run.health.guard("mlflow").errors)
print(json.dumps(states() == before), flush=True)
os._exit(0)"""
    receiver.body = b"{}"
    quick = {"MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}
    assert trained(tmp_path, script, no_proxy="127.0.0.1", **quick)
    assert len(receiver.posts) == 3
