"""Checkpoints that nobody told the monitor of, under plain `watch`."""

import copy
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import save

import gradlens_otel as gl
from tests.support.training import loss_of, mlp, watch


class Job:
    def __init__(self, **settings):
        self.model = mlp()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.monitor = watch(self.model, run="job", store=True, directory="runs", **settings)

    def train(self, steps=5, **logged):
        for _ in range(steps):
            (loss := loss_of(self.model)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.monitor.log(loss, **logged)
            logged = {}

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def named(self):
        """As the live run and its store say."""
        self.monitor._session.worker.store_now(30)
        path = self.monitor.explain().verdict.checkpoint
        assert gl.open_run("runs/job").verdict.checkpoint == path
        return path and os.path.relpath(path)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Job()
    with made.monitor:
        made.train()
        yield made


def test_a_save_is_seen_by_any_name_and_the_functions_come_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "users_module", module := type(os)("users_module"))
    module.__file__, module.keep = str(tmp_path / "users_module.py"), save
    before, job = (torch.save, torch.load, os.replace, shutil.move), Job()
    with job.monitor:
        job.train()
        module.keep(job.state(), "five.pt")
        job.train()
        with open("ten.pt", "wb") as file:
            torch.save(obj=job.state(), f=file)
        assert pickle.loads(pickle.dumps(os.replace)) is os.replace
    assert [(one.step, one.path, one.healthy) for one in gl.open_run("runs/job").checkpoints()] == [
        (5, "five.pt", True),
        (10, "ten.pt", True),
    ]
    assert (torch.save, torch.load, os.replace, shutil.move, module.keep) == (*before, before[0])


def test_a_copy_counts_only_if_it_is_of_this_step(job):
    old = copy.deepcopy(job.model.state_dict())
    job.train()
    torch.save(old, "old.pt")
    torch.save({"features": torch.ones(3)}, "cache.pt")
    job.train()
    assert job.named() is None
    torch.save(
        {f"module.{name}": one.to(torch.bfloat16) for name, one in job.model.state_dict().items()}, "new.pt"
    )
    job.train(1)
    assert job.named() == "new.pt"


@pytest.mark.parametrize(
    "rename", [lambda *paths: os.rename(*paths), lambda old, new: Path(old).replace(new)]
)
def test_renames_of_files_and_folders_are_followed(rename, job):
    for _ in range(2):
        torch.save(job.state(), "saving.tmp")
        rename("saving.tmp", "last.pt")
        assert job.named() == "last.pt"
        job.train()
    os.mkdir("partial")
    torch.save(job.state(), "partial/all.pt")
    rename("partial", "step-15")
    assert job.named() == "step-15/all.pt"
    os.mkdir("kept")
    shutil.move("step-15", "kept")
    assert job.named() == "kept/step-15/all.pt"
    assert [one.file for one in gl.open_run("runs/job").checkpoints()] == [
        "overwritten",
        "present",
        "present",
    ]


def test_a_checkpoint_of_several_files_waits_for_the_last(job):
    torch.save(job.model.state_dict(), "model-5.pt")
    assert job.named() is None
    torch.save(job.optimizer.state_dict(), "optimizer-5.pt")
    job.train()
    torch.save(job.model.state_dict(), "model-10.pt")
    assert job.named() == "model-5.pt"
    torch.save(job.optimizer.state_dict(), "optimizer-10.pt")
    assert job.named() == "model-10.pt"


def test_a_save_that_fails_or_is_cut_short_is_never_named(job):
    torch.save(job.state(), "good.pt")
    job.train()
    with pytest.raises((pickle.PicklingError, AttributeError)):
        torch.save(job.state() | {"schedule": lambda: None}, "failed.pt")
    job.train()
    torch.save(job.state(), "torn.pt")
    os.truncate("torn.pt", 200)
    assert job.named() == "good.pt"


def test_an_export_of_the_weights_is_not_resumed_from(job):
    torch.save(job.state(), "last.pt")
    job.train()
    torch.save(job.model.state_dict(), "best.pt")
    job.train()
    assert job.named() == "last.pt"
    assert [one.path for one in gl.open_run("runs/job").checkpoints()] == ["last.pt", "best.pt"]


def test_a_save_is_seen_during_a_pause(job):
    job.monitor.pause()
    torch.save(job.state(), "paused.pt")
    assert job.named() == "paused.pt"


def test_what_the_user_names_overrules(job):
    os.mkdir("five")
    torch.save(job.state(), "five/all.pt")
    job.monitor.checkpoint("five")
    job.train()
    torch.save(job.state(), "other.pt")
    assert job.named() == "five"
    assert len(gl.open_run("runs/job").checkpoints()) == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_save_in_the_background_has_the_step_of_its_call_and_counts_once_it_is_written(job):
    import torch.distributed.checkpoint as dcp

    class Slow(dcp.FileSystemWriter):
        def finish(self, *args, **kwargs):
            go_on.wait(60)
            super().finish(*args, **kwargs)

    go_on = threading.Event()
    dcp.save(job.state(), checkpoint_id="five")
    job.train()
    future = dcp.async_save(job.state(), storage_writer=Slow("ten"))
    job.train()
    assert job.named() == "five"
    go_on.set()
    future.result()
    job.monitor.close()
    assert [(one.step, one.healthy) for one in gl.open_run("runs/job").checkpoints()] == [
        (5, True),
        (10, True),
    ]


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_run_goes_on_from_the_checkpoint_that_it_loads_and_misses_its_optimizers_state(with_optimizer, job):
    job.train(45)
    torch.save(job.state(), "fifty.pt")
    job.train()
    job.monitor.close()
    again = Job()
    with again.monitor:
        saved = torch.load("fifty.pt")
        again.model.load_state_dict(saved["model"])
        if with_optimizer:
            again.optimizer.load_state_dict(saved["optimizer"])
        again.train(10)
    run = gl.open_run("runs/job")
    assert run.steps()["step"].tolist() == list(range(1, 61))
    found = [(one.incident.kind, one.incident.severity, one.cause) for one in run.explain()]
    assert found == ([] if with_optimizer else [("bad_resume", "warning", "optimizer_not_restored")])


@pytest.mark.extended
def test_safetensors_and_save_pretrained(tmp_path, monkeypatch):
    import safetensors.torch
    from transformers import GPT2Config, GPT2Model

    monkeypatch.chdir(tmp_path)
    model, other = (
        GPT2Model(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)) for _ in "ab"
    )
    with watch(model, run="job", store=True, directory="runs") as monitor:
        monitor.log(1.0)
        safetensors.torch.save_file(
            {name: one.clone() for name, one in model.state_dict().items()}, "a.safetensors"
        )
        monitor.log(1.0)
        model.save_pretrained("b")
        other.save_pretrained("other")
        assert type(model).from_pretrained("b").wte.weight.equal(model.wte.weight)
    assert [(one.step, one.path, one.healthy) for one in gl.open_run("runs/job").checkpoints()] == [
        (1, "a.safetensors", True),
        (2, "b", True),
    ]
    assert type(GPT2Model.from_pretrained("b")) is GPT2Model


def test_the_weights_of_a_finished_run_begin_a_new_one(job):
    torch.save(job.model.state_dict(), "final.pt")
    job.monitor.close()
    tuned = Job()
    with tuned.monitor:
        tuned.model.load_state_dict(torch.load("final.pt"))
        tuned.train(8)
    run = gl.open_run("runs/job")
    assert (run.steps()["step"].tolist(), run.verdict.level) == (list(range(1, 9)), "healthy")
