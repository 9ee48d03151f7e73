"""The row is named under the frameworks, and among ranks."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradlens_otel as gl
from tests.support.culprits import CULPRIT, dataset, net
from tests.support.ranks import end, start_ranks

pytestmark = pytest.mark.extended
QUIET = {"serve": False, "store": False}


@pytest.mark.parametrize("every", [1, 4])
def test_under_the_trainer(tmp_path, every):
    from transformers import Trainer, TrainingArguments

    from gradlens_otel.integrations.transformers import GradlensCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net()

        def forward(self, x, labels):
            return {"loss": (self.net(x) - labels).square().mean()}

    options = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(
        str(tmp_path), num_train_epochs=1, gradient_accumulation_steps=every, **options
    )
    rows, callback = [{"x": x, "labels": y} for x, y in dataset()], GradlensCallback(**QUIET)
    Trainer(Model(), arguments, train_dataset=rows, callbacks=[callback]).train()
    batch = callback.monitor.explain()[0].batch
    assert (batch.indices, batch.tensor) == ((CULPRIT,), "'x'")


def test_under_lightning(tmp_path):
    import lightning

    from gradlens_otel.integrations.lightning import GradlensCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch):
            return (self.net(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    callback = GradlensCallback(**QUIET)
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "accelerator": "cpu",
    }
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=[callback], **options)
    trainer.fit(Model(), DataLoader(dataset(), 8, shuffle=True))
    assert callback.monitor.explain()[0].batch.indices == (CULPRIT,)


def test_the_rank_that_had_the_row_is_named(tmp_path):
    script = """
import torch, gradlens_otel as gl
from torch.utils.data import DataLoader, DistributedSampler
from tests.support.culprits import dataset, fit, net
torch.distributed.init_process_group("gloo")
model, data = torch.nn.parallel.DistributedDataParallel(net()), dataset()
with gl.watch(model, run="job", serve=False, directory="runs") as monitor:
    fit(model, monitor, DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False)))
torch.distributed.destroy_process_group()
"""
    paths = {"PYTHONPATH": ":".join(filter(None, sys.path))}
    ranks = start_ranks(2, ["-c", script], tmp_path, lambda rank: paths)
    try:
        assert [one.wait(120) for one in ranks] == [0, 0], (tmp_path / "0.log").read_text()
    finally:
        end(ranks)
    told = gl.open_run(tmp_path / "runs" / "job").explain()[0]
    assert (told.cause, told.batch.rank, told.batch.indices) == ("bad_batch", CULPRIT % 2, (CULPRIT,))
    assert any("on rank 1, row" in line for line in told.evidence)
