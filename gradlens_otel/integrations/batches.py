"""How many samples and tokens a batch holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradlens_otel.guard import Guard
from gradlens_otel.integrations.sums import added
from gradlens_otel.loop.events import Subscriber


class BatchCounter(Subscriber):
    """Adds up the batches of a step."""

    def __init__(self, guard: Guard) -> None:
        self.rows_for_each = 1
        self._guard = guard
        self._totals: tuple[Any, Any] = (None, None)

    def batch_arrived(self, batch: object) -> None:
        samples, tokens = self._guard(counted, batch, self.rows_for_each) or (None, None)
        self._totals = added(self._totals[0], samples), added(self._totals[1], tokens)

    def take(self) -> tuple[Any, Any]:
        totals, self._totals = self._totals, (None, None)
        return totals


def counted(batch: object, rows_for_each: int = 1) -> tuple[Any, Any]:
    """Numbers or tensors, and None for what is not known. A sample of text may take several rows."""
    if not isinstance(batch, Mapping):
        return _rows(batch), None
    tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
    if {"prompt_mask", "completion_mask"} <= tensors.keys():  # what a policy answered
        prompts, answers = tensors["prompt_mask"], tensors["completion_mask"]
        return _rows(answers), torch.count_nonzero(prompts) + torch.count_nonzero(answers)
    if (tokens := tensors.get("input_ids")) is None:
        return _rows(batch), None
    mask, places = tensors.get("attention_mask"), tensors.get("position_ids")
    masked = mask is not None and mask.shape == tokens.shape
    count: Any = torch.count_nonzero(tensors["attention_mask"]) if masked else tokens.numel()
    if tokens.ndim != 2:
        return _rows(batch), count
    if mask is None and places is not None and places.shape == tokens.shape and len(tokens) == 1:
        return torch.count_nonzero(places == 1) // rows_for_each, count  # sequences, joined without padding
    return len(tokens) // rows_for_each, count


def _rows(batch: object) -> int | None:
    """The first dimension, if all of the batch's tensors agree on it."""
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.ndim else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    sizes = {_rows(part) for part in parts} - {None}
    return sizes.pop() if len(sizes) == 1 else None
