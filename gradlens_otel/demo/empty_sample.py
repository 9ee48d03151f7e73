"""The default fault: one sample of a real dataset is empty, and a mask that was written by hand cannot bear it."""

from collections.abc import Iterable

import torch
from torch.utils.data import DataLoader, Dataset

from gradlens_otel.demo.faults import Fault
from gradlens_otel.demo.models import CONTEXT, PADDING
from gradlens_otel.demo.training import BATCH, DemoBatch, Training, text

_STRIDE = 104_729  # a prime, which scatters the samples over the text


class Passages(Dataset[DemoBatch]):
    def __init__(self, size: int, empty: int) -> None:
        self._size, self._empty = size, empty

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> DemoBatch:
        start = index * _STRIDE % (len(text()) - CONTEXT - 1)
        row = text()[start : start + CONTEXT + 1]
        row = torch.full_like(row, PADDING) if index == self._empty else row
        return DemoBatch(row[:-1], row[1:], torch.ones(1))


class EmptySample(Fault):
    def training(self, model: str, seed: int) -> Training:
        return Training("padded", seed)

    def onset(self, steps: int) -> int:
        """Late, since nothing is left to see after a NaN."""
        return 7 * steps // 8 + 1

    def batches(self, training: Training, steps: int, at: int) -> Iterable[DemoBatch]:
        return DataLoader(Passages(steps * BATCH, empty=(at - 1) * BATCH + 5), BATCH)


EMPTY_SAMPLE = EmptySample("one sample of the dataset is empty, and so all padding", ("nonfinite",))
