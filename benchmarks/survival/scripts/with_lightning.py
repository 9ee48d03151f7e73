"""Lightning. It saves at the end of each epoch, since it does not find its place in a DataLoader again."""

import faults
import task

# isort: split
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = task.Model()

    def training_step(self, batch):
        return faults.strike(self.global_step + 1, self.model(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


module = Module()
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=faults.STEPS // faults.SAVE_EVERY,
    callbacks=[ModelCheckpoint("saves", "step-{step}", save_top_k=-1, auto_insert_metric_name=False)],
    logger=False,
    enable_progress_bar=False,
)
loader = torch.utils.data.DataLoader(task.rows(faults.SAVE_EVERY), task.BATCH)
trainer.fit(module, loader, ckpt_path=task.checkpoint_to_resume())
torch.save(module.state_dict(), "final.pt")
