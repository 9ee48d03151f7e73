"""Transformers, TRL and Lightning through their callbacks, and stable-baselines3 under `gradlens-otel run`."""

import os
import random
import subprocess
import sys
from pathlib import Path

import torch
from torch.nn import functional as F

import gradlens_otel as gl
from benchmarks.detection.kinds.generative import ring
from benchmarks.detection.kinds.trial import QUIET, mlp, training

_WORDS = [f"w{number}" for number in range(18)]
_ARGUMENTS = {"output_dir": "out", "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
_ARGUMENTS |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 2}


def _language_model():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["pad", "end", *_WORDS])}, "pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen2Config(vocab_size=20, num_hidden_layers=1, pad_token_id=0, eos_token_id=1, **sizes)
    Qwen2ForCausalLM(config).save_pretrained("start")
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")


def _fit(trial, trainer):
    from transformers import TrainerCallback

    from gradlens_otel.integrations.transformers import GradlensCallback

    class Counter(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            trial.step = state.global_step + 1
            if trial.has("rate"):  # or the scheduler would put the rate back
                trainer.lr_scheduler.base_lrs = [1000 * args.learning_rate] * len(
                    trainer.lr_scheduler.base_lrs
                )

    trial.plan(trainer.args.max_steps)
    trainer.add_callback(Counter())
    trainer.add_callback(callback := GradlensCallback(**QUIET))
    try:
        trainer.train()
    except RuntimeError:  # sampling from NaN
        if trial.fault is None:
            raise
        callback.monitor.close()
    return callback.monitor.incidents()


@training("few_rows", "rate", "nan", "weights")
def transformers_fine_tune(trial):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    def texts(count):
        ids = 2 + torch.randint(3, (count, 12)).cumsum(1) % 18
        return [{"input_ids": row, "labels": row} for row in ids]

    _language_model()
    schedule = {
        "max_steps": 300,
        "eval_strategy": "steps",
        "eval_steps": 20,
        "per_device_eval_batch_size": 128,
    }
    arguments = TrainingArguments(**_ARGUMENTS, **schedule, learning_rate=4e-3, seed=trial.seed)
    model, rows = AutoModelForCausalLM.from_pretrained("start"), 16 if trial.fault == "few_rows" else 3000
    incidents = _fit(trial, Trainer(model, arguments, train_dataset=texts(rows), eval_dataset=texts(128)))
    trial.onset *= trial.fault != "few_rows"
    return incidents


@training("weights", "nan", "rate")
def trl_dpo(trial):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    def text(words):
        return " " + " ".join(random.choices(words, k=4))

    random.seed(trial.seed)  # again, since a first import of those two draws numbers
    rows = [
        {"prompt": text(_WORDS), "chosen": text(_WORDS[:13]), "rejected": text(_WORDS[5:])}
        for _ in range(1200)
    ]
    words = _language_model()
    arguments = DPOConfig(
        **_ARGUMENTS, max_steps=150, learning_rate=trial.choose(1e-3, 3e-3), seed=trial.seed
    )
    return _fit(
        trial,
        DPOTrainer("start", args=arguments, train_dataset=Dataset.from_list(rows), processing_class=words),
    )


@training("rate", "weights")  # with NaN, these three libraries raise by themselves
def trl_grpo(trial):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def low_words(completions, **_):  # different ones, so that a policy which is stuck on one does badly
        return [len(set(one.split()) & set(_WORDS[:6])) / 4 for one in completions]

    words, prompts = _language_model(), Dataset.from_dict({"prompt": _WORDS * 20})
    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 4}
    rates = {"beta": trial.choose(0.02, 0.1), "learning_rate": 3e-3}
    arguments = GRPOConfig(**_ARGUMENTS, **sizes, **rates, max_steps=180, seed=trial.seed)
    return _fit(trial, GRPOTrainer("start", low_words, arguments, prompts, processing_class=words))


@training("nan", "weights", "rate")
def lightning_gan(trial):
    import lightning

    from gradlens_otel.integrations.lightning import GradlensCallback

    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.judge, self.automatic_optimization = mlp(8, 64, 2), mlp(2, 64, 64, 1), False

        def configure_optimizers(self):
            return [
                torch.optim.Adam(one.parameters(), 1e-3, betas=(0.5, 0.99))
                for one in (self.judge, self.maker)
            ]

        def training_step(self, real, number):
            trial.step, fake = number + 1, self.maker(torch.randn(len(real), 8))
            losses = (
                lambda: F.relu(1 - self.judge(real)).mean() + F.relu(1 + self.judge(fake.detach())).mean(),
                lambda: -self.judge(fake).mean(),
            )
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    trial.plan(600)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    callback = GradlensCallback(**QUIET)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(Gan(), torch.utils.data.DataLoader(ring(600 * 64).split(64), batch_size=None))
    return callback.monitor.incidents()


_SCRIPT = """
import stable_baselines3, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from benchmarks.detection.kinds.trial import Trial

torch.set_num_threads(1)
with Trial({seed}, {fault!r}) as trial:
    trial.plan({steps})
    agent = stable_baselines3.{algorithm}("MlpPolicy", "{task}", seed={seed}, **{settings})
    agent.lr_schedule = lambda _: agent.learning_rate * (1000 if trial.has("rate") else 1)
    first = next(iter(agent.policy.parameters()))

    def count(optimizer, *_):
        trial.step += optimizer.param_groups[0]["params"][0] is first

    register_optimizer_step_post_hook(count)
    agent.learn({timesteps}, lambda *_: not trial.fault or trial.step < trial.onset + 400, log_interval=1)
print(trial.digest)
"""


def _stable_baselines3(trial, algorithm, task, timesteps, steps, **settings):
    trial.plan(steps)
    Path("train.py").write_text(_SCRIPT.format(seed=trial.seed, fault=trial.fault, **locals()))
    paths = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "gradlens_otel", "run", "--", sys.executable, "train.py"]
    environment = os.environ | {"GRADLENS_SERVE": "0", "PYTHONPATH": paths}
    ended = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=trial.fault is None
    )
    trial.digest = ended.stdout.strip()
    (folder,) = Path("gradlens-runs").iterdir()
    return gl.open_run(folder).incidents()


@training("weights", "rate")
def sb3_ppo(trial):
    return _stable_baselines3(
        trial, "PPO", "CartPole-v1", 10_240, 960, n_steps=512, n_epochs=6, learning_rate=1e-3
    )


@training("rate", "weights")
def sb3_sac(trial):
    sizes = {"batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}, "train_freq": 3}
    return _stable_baselines3(trial, "SAC", "Pendulum-v1", 3700, 1200, learning_rate=3e-3, **sizes)
