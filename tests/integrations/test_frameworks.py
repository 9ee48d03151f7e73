"""Real training in each framework, held against what the framework itself computed."""

import contextlib
import gc
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradlens_otel as gl
from gradlens_otel import lifecycle
from gradlens_otel.loop.stopwatch import Stopwatch
from tests.support.endings import Endings
from tests.support.process import torchs_state
from tests.support.training import float64_norms, mlp

pytestmark = pytest.mark.filterwarnings("ignore")


SETTINGS = {"serve": False, "store": False}


@pytest.fixture
def endings(monkeypatch):
    with contextlib.closing(Endings()) as started:
        for name, value in started.environment.items():
            monkeypatch.setenv(name, value)
        yield started


def phases(metrics):
    return {
        phase for phase, seconds in metrics.by("phase", "gradlens_phase_seconds_total").items() if seconds
    }


def lightning_module(fail_at=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses, self.norms = mlp(), [], []

        def training_step(self, x):
            if self.global_step == fail_at:
                raise ZeroDivisionError
            loss = (self.net(x) - 1).square().mean()
            self.losses.append(loss.item())
            self.log("batches", float(len(self.losses)))
            return loss

        def validation_step(self, x):
            self.log("val_loss", self.net(x).square().mean(), on_step=True, on_epoch=True)

        def on_before_optimizer_step(self, optimizer):
            self.norms.append(math.hypot(*float64_norms(self).values()))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    return Module()


def fit(module, callback, directory, epochs, checkpoint=None, **more):
    import lightning

    options = {
        "logger": False,
        "enable_progress_bar": False,
        "default_root_dir": directory,
        "accelerator": "cpu",
    }
    more = more or {"accumulate_grad_batches": 2, "gradient_clip_val": 1e-3}
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], **options, **more)
    loader = DataLoader(torch.randn(48, 8), batch_size=8)
    trainer.fit(module, loader, loader, ckpt_path=checkpoint)
    return trainer


def test_lightning(endings, tmp_path):
    from gradlens_otel.integrations.lightning import GradlensCallback

    module, callback = lightning_module(), GradlensCallback(run="lit", **SETTINGS)
    trainer = fit(module, callback, tmp_path, epochs=2)
    history, (metrics,) = callback.monitor.get_history(), endings.metrics()
    assert history["step"] == [1, 2, 3, 4, 5, 6]
    assert history["loss"] == pytest.approx(torch.tensor(module.losses).view(6, 2).mean(1).tolist())
    assert history["global_grad_norm"] == pytest.approx(module.norms, rel=1e-5)
    assert (metrics.value("gradlens_samples_total"), metrics.value("gradlens_planned_steps")) == (96, 6)
    assert phases(metrics) >= {"train", "data", "eval", "checkpoint"}
    held_out = pytest.approx(trainer.callback_metrics["val_loss"].item())
    assert metrics.by("name", "gradlens_custom") == {"batches": 12, "val_loss_epoch": held_out}
    assert "save_checkpoint" not in vars(trainer)
    del callback.log, callback.log_dict  # Lightning's own, which hold the module
    assert pickle.loads(pickle.dumps(callback)).monitor is None

    fit(
        lightning_module(),
        callback,
        tmp_path,
        epochs=3,
        checkpoint=trainer.checkpoint_callback.best_model_path,
    )
    assert callback.monitor.get_history()["step"] == [7, 8, 9]


def test_a_short_last_window_in_lightning_gives_the_mean_of_its_own_batches(tmp_path):
    from gradlens_otel.integrations.lightning import GradlensCallback

    module, callback = lightning_module(), GradlensCallback(**SETTINGS)
    fit(module, callback, tmp_path, epochs=1, accumulate_grad_batches=4)
    means = [window.mean().item() for window in torch.tensor(module.losses).split(4)]
    assert callback.monitor.get_history()["loss"] == pytest.approx(means)


def test_manual_optimisation_in_lightning_has_a_step_for_each_batch_and_a_loss_for_each_optimizer(tmp_path):
    import lightning

    from gradlens_otel.integrations.lightning import GradlensCallback

    class Rivals(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.critic, self.automatic_optimization = nn.Linear(8, 8), nn.Linear(8, 1), False

        def training_step(self, x):
            for name, optimizer in zip(losses, self.optimizers(), strict=True):
                with optimizer.toggle_model():
                    loss = self.critic(self.maker(x)).square().mean()
                    losses[name].append(loss.item())
                    optimizer.zero_grad()
                    self.manual_backward(loss)
                    optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(getattr(self, name).parameters(), 0.1) for name in losses]

    losses, callback = {"maker": [], "critic": []}, GradlensCallback(serve=False)
    fit(Rivals(), callback, tmp_path, epochs=2, limit_val_batches=0)
    steps = gl.open_run(callback.monitor.directory).steps()
    assert list(steps["step"]) == list(range(1, 13))
    for name, own in losses.items():
        assert list(steps[f"metric.loss/{name}"]) == pytest.approx(own)


def test_a_crash_in_lightning_reads_failed(endings, tmp_path):
    from gradlens_otel.integrations.lightning import GradlensCallback

    with pytest.raises(ZeroDivisionError):
        fit(lightning_module(fail_at=2), GradlensCallback(**SETTINGS), tmp_path, epochs=1)
    assert endings.metrics()[0].value("gradlens_run_state", state="failed") == 1


def hugging_face_trainer(callbacks, directory, **arguments):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2))
    mask = torch.arange(8) < 6
    texts = [{"input_ids": row, "labels": row, "attention_mask": mask} for row in torch.randint(64, (64, 8))]
    usual = {
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "report_to": "none",
        "use_cpu": True,
    }
    arguments = TrainingArguments(directory, max_grad_norm=0.01, disable_tqdm=True, **usual, **arguments)
    return Trainer(model, arguments, train_dataset=texts, eval_dataset=texts, callbacks=callbacks)


def test_transformers(endings, tmp_path):
    from gradlens_otel.integrations.transformers import GradlensCallback

    callback = GradlensCallback(**SETTINGS)
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    (trainer := hugging_face_trainer([callback], tmp_path, **arguments)).train()
    (unwatched := hugging_face_trainer([], tmp_path, **arguments)).train()
    theirs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    history, (metrics,) = callback.monitor.get_history(), endings.metrics()
    assert history["step"] == [entry["step"] for entry in theirs] == [1, 2, 3, 4]
    assert history["global_grad_norm"] == pytest.approx([entry["grad_norm"] for entry in theirs], rel=1e-5)
    assert history["loss"] == pytest.approx([entry["loss"] for entry in theirs], abs=1e-3)
    totals = [
        metrics.value(f"gradlens_{name}") for name in ("samples_total", "tokens_total", "planned_steps")
    ]
    assert totals == [64, 64 * 6, 4]
    *_, evaluation, _ = trainer.state.log_history
    assert metrics.value("gradlens_custom", name="eval_loss") == pytest.approx(evaluation["eval_loss"])
    assert phases(metrics) >= {"train", "data", "eval", "checkpoint"}
    assert all(map(torch.equal, trainer.model.parameters(), unwatched.model.parameters()))


def test_the_nan_that_trainers_log_hides(tmp_path):
    from gradlens_otel.integrations.transformers import GradlensCallback

    callback = GradlensCallback(**SETTINGS)
    trainer = hugging_face_trainer([callback], tmp_path, save_strategy="no")
    trainer.model.transformer.h[0].mlp.c_fc.weight.data[0, 0] = math.nan
    trainer.train()
    assert math.isfinite(trainer.state.log_history[0]["loss"])
    assert math.isnan(callback.monitor.get_stats()["loss"])
    assert [(one.kind, one.layer) for one in callback.monitor.incidents()] == [
        ("nonfinite", "transformer.h.0.mlp.c_fc")
    ]


class Clock:
    """It moves only when told to: by a second for a batch, and by a hundred for a wait for the device."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(Stopwatch.__init__, "__defaults__", (lambda: self.now,))

    def load(self, rows):
        self.now += 1
        return torch.utils.data.default_collate(rows)

    def wait(self, *_, **__):
        self.now += 100


def test_in_lightning_only_the_fetch_is_the_wait_for_data(endings, tmp_path, monkeypatch):
    import lightning

    from gradlens_otel.integrations.lightning import GradlensCallback

    clock, module = Clock(monkeypatch), lightning_module()
    module.on_train_batch_end = clock.wait
    module.transfer_batch_to_device = lambda batch, *_: clock.wait() or batch
    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", callbacks=[GradlensCallback(**SETTINGS)], **options
    )
    trainer.fit(module, DataLoader(torch.randn(48, 8), batch_size=8, collate_fn=clock.load))
    assert endings.metrics()[0].value("gradlens_phase_seconds_total", phase="data") == 12


def test_in_transformers_only_the_fetch_is_the_wait_for_data(endings, tmp_path, monkeypatch):
    from gradlens_otel.integrations.transformers import GradlensCallback

    clock, before = Clock(monkeypatch), torchs_state()["patched"]
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no"}
    trainer = hugging_face_trainer([GradlensCallback(**SETTINGS)], tmp_path, **arguments)
    trainer.data_collator, trainer.log = clock.load, clock.wait
    trainer.train()
    assert endings.metrics()[0].value("gradlens_phase_seconds_total", phase="data") == 8
    assert torchs_state()["patched"] == before


def test_a_trainer_that_crashed_reads_failed_and_is_not_kept(endings, tmp_path):
    from gradlens_otel.integrations.transformers import GradlensCallback

    before = torchs_state()["patched"]
    trainer = hugging_face_trainer([GradlensCallback(**SETTINGS)], tmp_path, save_strategy="no")
    trainer.data_collator = lambda rows: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert endings.metrics()[0].value("gradlens_run_state", state="failed") == 1
    del trainer
    gc.collect()
    assert torchs_state()["patched"] == before
    lifecycle.close_abandoned()


def test_accelerate(endings, tmp_path):
    from accelerate import Accelerator

    from gradlens_otel.integrations.accelerate import attach

    backward, accelerator, model = (
        torch.autograd.backward,
        Accelerator(cpu=True, gradient_accumulation_steps=2),
        mlp(),
    )
    with pytest.raises(ValueError, match=r"after accelerator\.prepare"):
        attach(accelerator)
    loader = DataLoader(torch.randn(44, 8), batch_size=8)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    monitor, losses, norms = attach(accelerator, **SETTINGS), [], []
    for x in loader:
        with accelerator.accumulate(model):
            losses.append(nn.functional.mse_loss(model(x), torch.ones(len(x), 4)))
            accelerator.backward(losses[-1])
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 1e-3).item())
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    for x in loader:
        model(x)
    accelerator.save_state(tmp_path / "state")
    accelerator.end_training()
    history, (metrics,) = monitor.get_history(), endings.metrics()
    assert history["loss"] == pytest.approx(torch.stack(losses).view(3, 2).mean(1).tolist())
    assert history["global_grad_norm"] == pytest.approx(norms, rel=1e-5)
    assert metrics.value("gradlens_samples_total") == 44
    assert phases(metrics) >= {"train", "data", "eval", "checkpoint"}
    assert torch.autograd.backward is backward
