"""python with_lightning.py"""

import lightning as L
import torch
from torch import nn

from gradlens_otel.integrations.lightning import GradlensCallback


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, x):
        return (self.net(x) - x.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = L.Trainer(max_epochs=1, logger=False, callbacks=[GradlensCallback()])
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(640, 16), batch_size=32))
