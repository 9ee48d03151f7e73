"""Under `run`, each framework's checkpoints are known, and a resumed job goes on with its own step numbers."""

import os
import subprocess
import sys

import pytest

import gradlens_otel as gl
from tests.support import engines
from tests.support.night import RUN
from tests.support.ranks import torchrun

HEAD = """
import os, sys, torch
resume = sys.argv[1] if sys.argv[1:] else None
torch.manual_seed(0)
net, rows = torch.nn.Linear(4, 1), torch.randn(400, 4)
def fail_at(step):
    if step == 14 and not resume:
        raise RuntimeError("the node broke")
"""
TRAINER = """
from transformers import Trainer, TrainerCallback, TrainingArguments
class Mine(Trainer):
    def compute_loss(self, model, inputs, **_):
        fail_at(self.state.global_step)
        return model(inputs["input"]).square().mean()
settings = TrainingArguments("out", max_steps=20, save_steps=5, report_to="none", use_cpu=True, disable_tqdm=True)
Mine(net, settings, train_dataset=[{"input": row} for row in rows]).train(resume_from_checkpoint=resume)
"""
LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net
    def training_step(self, batch):
        fail_at(self.global_step)
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
saver = L.pytorch.callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=5, save_top_k=-1)
trainer = L.Trainer(max_steps=20, callbacks=[saver], logger=False, enable_progress_bar=False, accelerator="cpu")
trainer.fit(Module(), torch.utils.data.DataLoader(rows, 8), ckpt_path=resume)
"""
LOOP = """
for step in range(int(resume.rpartition("-")[2]) + 1 if resume else 1, 21):
    update(rows[step * 8 :][:8])
    if step % 5 == 0:
        keep(f"step-{step}")
    fail_at(step)
"""
PLAIN_UPDATE = """
def update(x):
    net(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
ACCELERATE = f"""
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
net, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
keep = accelerator.save_state
if resume:
    accelerator.load_state(resume)
{PLAIN_UPDATE}{LOOP}"""
DISTRIBUTED = f"""
from torch.distributed.checkpoint import async_save, load
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
torch.distributed.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(net.parameters())
state = lambda: dict(zip(("model", "optimizer"), get_state_dict(net, optimizer)))
keep = lambda path: async_save(state(), checkpoint_id=path).result()
if resume:
    load(saved := state(), checkpoint_id=resume)
    set_state_dict(net, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
{PLAIN_UPDATE}{LOOP}"""
DEEPSPEED = f"""
import deepspeed
torch.distributed.init_process_group("gloo")
config = {{"train_micro_batch_size_per_gpu": 8, "zero_optimization": {{"stage": 1}}}}
engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.Adam(net.parameters()), config=config)
keep = lambda tag: engine.save_checkpoint("out", tag)
if resume:
    engine.load_checkpoint(*os.path.split(resume))
def update(x):
    engine.backward(engine(x).square().mean())
    engine.step()
{LOOP}"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("script", "ranks", "named"),
    [
        pytest.param(TRAINER, 1, "out/checkpoint-10", id="trainer"),
        pytest.param(LIGHTNING, 1, "out/step=10.ckpt", id="lightning", marks=pytest.mark.slow),
        pytest.param(ACCELERATE, 1, "step-10", id="accelerate", marks=pytest.mark.slow),
        pytest.param(DISTRIBUTED, 2, "step-10", id="distributed", marks=pytest.mark.slow),
        pytest.param(DEEPSPEED, 2, "out/step-10", id="deepspeed", marks=pytest.mark.slow),
    ],
)
def test_a_failed_job_resumes_as_one_run(script, ranks, named, tmp_path):
    (tmp_path / "train.py").write_text(HEAD + script)
    launcher = torchrun(ranks) if ranks > 1 else [sys.executable]
    environ = os.environ | {"GRADLENS_RUN": "job", "GRADLENS_SERVE": "0", "GRADLENS_DIRECTORY": "runs"}
    environ |= engines.ENVIRONMENT if script is DEEPSPEED else {}
    command = [*RUN, "--restarts", "1", "--resume-with", "{checkpoint}", "--", *launcher, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for rank in range(ranks):
        run = gl.open_run(tmp_path / "runs/job", rank=rank)
        assert run.attempts[0]["restart_checkpoint"] == str(tmp_path / named)
        assert sorted(set(run.steps()["step"].tolist())) == list(range(1, 21))
        assert [one.step for one in run.checkpoints() if one.healthy] == [5, 10, 15, 20]
        assert run.verdict.level == "healthy", run.explain()
