"""Transformers' Trainer, which shuffles, and resumes in the middle of an epoch."""

import faults
import task
import torch
import transformers


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return faults.strike(self.state.global_step + 1, model(**inputs))


model = task.Model()
arguments = transformers.TrainingArguments(
    "saves",
    max_steps=faults.STEPS,
    save_steps=faults.SAVE_EVERY,
    per_device_train_batch_size=task.BATCH,
    learning_rate=3e-3,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=[{"x": row} for row in task.rows(70)])
trainer.train(resume_from_checkpoint=task.checkpoint_to_resume())
torch.save(model.state_dict(), "final.pt")
