"""TRL's trainers, held against their own counts and logs."""

import math

import pytest
import torch
from click.testing import CliRunner

import gradlens_otel as gl
from gradlens_otel.cli import main

pytestmark = [pytest.mark.extended, pytest.mark.filterwarnings("ignore")]

WORDS = ["<pad>", "<eos>", *"uvwxyz"]


def trained(directory, method, rows, watched=True, trainer=None, **settings):
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    from gradlens_otel.integrations.transformers import GradlensCallback

    torch.manual_seed(0)
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=8, pad_token_id=0, eos_token_id=1, **sizes)).save_pretrained(
        directory / "start"
    )
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 4}
    callback = GradlensCallback(serve=False, directory=directory)
    made = getattr(trl, f"{method}Trainer")(
        str(directory / "start"),
        args=getattr(trl, f"{method}Config")(directory, **quiet, **plain, **batches, **settings),
        train_dataset=Dataset.from_list(rows * 32),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"),
        callbacks=[callback] * watched,
        **trainer or {},
    )
    made.train()
    return made, watched and gl.open_run(callback.monitor.directory)


def replayed(directory):
    (folder,) = (path.parent for path in directory.glob("*/rank-0.sqlite"))
    return CliRunner().invoke(main, ["replay", str(folder)]).stdout


def known(values):
    return [value for value in values if not math.isnan(value)]


def assert_agrees(trainer, run, *metrics):
    log, steps = trainer.state.log_history[:-1], run.steps()
    assert known(steps["samples"]) == [8] * 4
    assert sum(known(steps["tokens"])) == log[-1]["num_tokens"]
    for name in metrics:
        assert known(steps[f"metric.{name}"]) == pytest.approx([row[name] for row in log])


def test_grpo_counts_the_answers_that_it_trains_on(tmp_path):
    def count_of_u(completions, **_):
        return [float(text.count("u")) for text in completions]

    settings = {
        "trainer": {"reward_funcs": count_of_u},
        "num_generations": 4,
        "max_completion_length": 5,
        "beta": 0.1,
    }
    rows = [{"prompt": "u v"}, {"prompt": "w"}]
    trainer, run = trained(tmp_path, "GRPO", rows, **settings)
    assert_agrees(trainer, run, "reward", "kl", "entropy")
    assert 'Judged as reinforcement training, by "reward".' in replayed(tmp_path)
    unwatched, _ = trained(tmp_path, "GRPO", rows, watched=False, **settings)
    assert all(map(torch.equal, trainer.model.parameters(), unwatched.model.parameters()))


def test_dpo_counts_pairs(tmp_path):
    trainer, run = trained(tmp_path, "DPO", [{"prompt": "u v", "chosen": " w", "rejected": " x y z"}])
    assert_agrees(trainer, run, "rewards/margins")
    assert "Judged as supervised training." in replayed(tmp_path)


def test_sequences_that_are_joined_without_padding_are_counted(tmp_path):
    rows = [{"text": "u v w"}, {"text": "x y"}]
    assert_agrees(*trained(tmp_path, "SFT", rows, padding_free=True, max_length=None), "mean_token_accuracy")
