"""An ordinary training loop, a step at a time, on the language reference that comes with Python."""

from functools import cache
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradlens_otel.demo.models import BYTES, CONTEXT, PaddedTransformer, Stack, Transformer

MODELS = ("transformer", "mlp", "cnn")
BATCH = 16


class DemoBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    weights: Tensor  # of each sample in the loss


@cache
def text() -> Tensor:
    words = " ".join(topics.values()).split()
    return torch.frombuffer(bytearray(" ".join(words).encode()), dtype=torch.uint8).long()


def draw(generator: torch.Generator, size: int = BATCH, length: int = CONTEXT) -> Tensor:
    starts = torch.randint(len(text()) - length - 1, (size, 1), generator=generator)
    return text()[starts + torch.arange(length + 1)]


class Training:
    """Its attributes are the handles by which a fault takes hold."""

    def __init__(
        self, model: str = "transformer", seed: int = 0, *, sigmoid: bool = False, fp16: bool = False
    ):
        torch.manual_seed(seed)
        self.model: nn.Module
        if sigmoid:
            self.model = Stack(model == "cnn", depth=12, activation=nn.Sigmoid)
        elif model == "padded":
            self.model = PaddedTransformer()
        else:
            self.model = Transformer() if model == "transformer" else Stack(model == "cnn")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-3)
        self.scaler = torch.amp.GradScaler("cpu", enabled=fp16)
        self.zeroes_gradients = True
        self._generator = torch.Generator().manual_seed(seed)

    @property
    def middle(self) -> str:
        """A hidden layer that a ReLU follows."""
        return "blocks.1.mlp.up" if isinstance(self.model, Transformer) else "layers.2"

    def batch(self) -> DemoBatch:
        rows = draw(self._generator)
        inputs = (
            rows[:, :-1] if isinstance(self.model, Transformer) else F.one_hot(rows[:, :-1], BYTES).float()
        )
        return DemoBatch(inputs, rows[:, 1:], torch.ones(BATCH, 1))

    def step(self, batch: DemoBatch) -> Tensor:
        with torch.autocast("cpu", torch.float16, enabled=self.scaler.is_enabled()):
            logits = self.model(batch.inputs)
        losses = F.cross_entropy(logits.float().flatten(0, 1), batch.targets.flatten(), reduction="none")
        loss = (losses.view_as(batch.targets) * batch.weights).mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.zeroes_gradients:
            self.optimizer.zero_grad()
        return loss.detach()
