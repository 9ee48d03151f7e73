"""python with_transformers.py"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from gradlens_otel.integrations.transformers import GradlensCallback

model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=16, n_embd=32, n_layer=2, n_head=2))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (160, 16))]
arguments = TrainingArguments("output", num_train_epochs=1, report_to="none")

Trainer(model, arguments, train_dataset=texts, callbacks=[GradlensCallback()]).train()
