"""Protection where the loop is not the user's to change. Each has one NaN batch, and then a spike of the rate."""

import itertools
import json
import math
import sys

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from tests.support.ranks import run_program

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore")]
STEPS, POISONED, SPIKE = 260, 100, range(200, 202)
SETTINGS = {"serve": False, "store": False, "protect": "rollback"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
        self.losses, self.updates = [], []

    def forward(self, x):
        self.updates.append(int(self.optimizer.state.get(self.layers[0].weight, {}).get("step", 0)))
        x = x * math.nan if len(self.updates) == POISONED else x
        loss = (self.layers(x[:, :8]) - x[:, :1].abs() - 0.5 * x[:, 8:]).square().mean()
        self.losses.append(loss.item())
        return {"loss": loss}

    def optimizers(self):
        self.optimizer = torch.optim.AdamW(self.parameters(), 5e-3)
        rate = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda done: 1000 if done in SPIKE else 1)
        return self.optimizer, rate


def rows():
    return torch.randn(64 * STEPS, 9, generator=torch.Generator().manual_seed(0))


def check(losses, updates, incidents):
    """Adam's own count of updates shows what was left out and what was undone."""
    assert updates[POISONED - 2 : POISONED + 2] == [POISONED - 2, POISONED - 1, POISONED - 1, POISONED]
    [back] = [after for before, after in itertools.pairwise(updates) if after < before]
    assert POISONED < back < SPIKE.start
    assert max(losses[-20:]) < 0.6 < 10 < losses[SPIKE.stop]
    assert [one.kind for one in incidents if one.severity == "critical"] == []
    assert any("went back" in one.message for one in incidents)


def test_under_lightning():
    import lightning

    from gradlens_otel.integrations.lightning import GradlensCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x):
            return self.net(x)

        def configure_optimizers(self):
            optimizer, rate = self.net.optimizers()
            return [optimizer], [{"scheduler": rate, "interval": "step"}]

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    callback, module = GradlensCallback(**SETTINGS), Module()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(rows(), 64))
    check(module.net.losses, module.net.updates, callback.monitor.incidents())


def test_under_the_trainer_of_transformers_which_clips(tmp_path):
    import transformers

    from gradlens_otel.integrations.transformers import GradlensCallback

    callback, net = GradlensCallback(**SETTINGS), Net()
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=64,
        max_steps=STEPS,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    data = [{"x": row} for row in rows()]
    transformers.Trainer(
        net, arguments, train_dataset=data, optimizers=net.optimizers(), callbacks=[callback]
    ).train()
    check(net.losses, net.updates, callback.monitor.incidents())


def test_under_run(tmp_path):
    command = [sys.executable, "-m", "gradlens_otel", "run", "--", sys.executable, "-m", __name__]
    environment = {
        "GRADLENS_PROTECT": "rollback",
        "GRADLENS_RUN": "saved",
        "GRADLENS_DIRECTORY": str(tmp_path),
    }
    result, [metrics] = run_program(command, tmp_path, **environment)
    assert result.returncode == 0, result.stderr
    check(*json.loads(result.stdout), gl.open_run(tmp_path / "saved").incidents())
    assert metrics.value("gradlens_protection_actions_total", action="rollback") == 1


if __name__ == "__main__":
    model = Net()
    adam, schedule = model.optimizers()
    for batch in rows().split(64):
        model(batch)["loss"].backward()
        adam.step()
        adam.zero_grad()
        schedule.step()
    print(json.dumps([model.losses, model.updates]))
