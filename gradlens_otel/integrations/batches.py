"""How many samples and tokens a batch holds."""

# Python swallows an interrupt that comes while it closes an unfinished generator, so any() gets lists.
# ruff: noqa: C419

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradlens_otel.collectors.setup_inspector import SetupInspector
from gradlens_otel.guard import Guard
from gradlens_otel.integrations.sums import added
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.loop.tracker import StepTracker

Counts = tuple[Any, Any, Any]  # samples, tokens, and the positions that hold those and their padding
_NOTHING: Counts = (None, None, None)


class Inputs:
    """Reads a batch's size from the arguments of the model's call."""

    def __init__(self, tracker: StepTracker, inspector: SetupInspector) -> None:
        modules = [module for _, module in tracker.layout.modules.values()]
        self._time_first = any([vars(module).get("batch_first") is False for module in modules])
        self._embeds = any([isinstance(module, nn.Embedding) for module in modules])
        self._tracker, self._inspector = tracker, inspector
        self._last: tuple[int, weakref.ref[Tensor]] | None = None  # a step, and its latest input

    def counted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Counts:
        """Where networks take turns, or several passes are under way, one call's input is not the batch."""
        if self._tracker.engine.pipelines or self._inspector.evidence.optimizers_alternate:
            return _NOTHING
        named = args[0] if args and isinstance(args[0], Mapping) else kwargs
        tensors = [one for one in (*args, *named.values()) if isinstance(one, Tensor)]
        if not tensors or (first := tensors[0]).ndim < 2:
            return _NOTHING
        last, self._last = self._last, (self._tracker.step, weakref.ref(first))
        if last is not None and last[0] == self._tracker.step and last[1]() is first:
            return _NOTHING  # the same batch again, as in a line search
        if "input_ids" in named:
            return _with_positions(named, 1)
        is_text = self._embeds and first.ndim == 2 and first.dtype in (torch.int64, torch.int32)
        return None if self._time_first else _rows(tensors), first.numel() if is_text else None, None


class BatchCounter(Subscriber):
    """Adds up the batches of a step. Until a loader has given one, `inputs` stand in for them."""

    listening = False  # while an input waits for its backward pass

    def __init__(self, guard: Guard) -> None:
        self.rows_for_each = 1
        self.inputs: Inputs | None = None
        self._guard = guard
        self._totals = self._of_input = _NOTHING

    def batch_arrived(self, batch: object) -> None:
        if self.inputs is not None:
            self.inputs, self._totals, self.listening = None, _NOTHING, False
        self._add(self._guard(_with_positions, batch, self.rows_for_each) or _NOTHING)

    def input_arrived(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.inputs is not None:
            self._of_input, self.listening = self.inputs.counted(args, kwargs), True

    def backward_begins(self, outputs: Sequence[Any]) -> None:
        self.listening = False
        self._add(self._of_input)

    def take(self) -> Counts:
        totals, self._totals, self.listening = self._totals, _NOTHING, False
        return totals

    def _add(self, more: Counts) -> None:
        samples, tokens, positions = self._totals
        self._totals = added(samples, more[0]), added(tokens, more[1]), added(positions, more[2])


def _with_positions(batch: object, rows_for_each: int) -> Counts:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return *counted(batch, rows_for_each), tokens.numel() if isinstance(tokens, Tensor) else None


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
