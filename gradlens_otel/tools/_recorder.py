"""Keeping what passes through some layers."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn

from gradlens_otel.guard import logger
from gradlens_otel.tensors import bytes_of, map_tensors, tensors_in
from gradlens_otel.tools._choice import layers
from gradlens_otel.tools._hooks import Hooks, Kind
from gradlens_otel.torch_access.hooks.internals import current_backward, without_dispatch_modes


class Recorder(Mapping[str, list[Any]], AbstractContextManager["Recorder"]):
    """By layer, a list with a detached copy from each call. See `attach` for the kinds, `layers` for the choice.

    `condition(name, value)` says whether to keep a value. `reduction(kept, value)` folds each into the one
    record before it. What would exceed `max_bytes` is counted in `dropped`. Copies go to `device`.
    """

    def __init__(
        self,
        model: nn.Module,
        kind: Kind = "output",
        *,
        names: str | Iterable[str] | None = None,
        types: type | Iterable[type] | None = None,
        indices: int | Iterable[int] | None = None,
        depth: int | None = None,
        condition: Callable[[str, Any], object] | None = None,
        reduction: Callable[[Any, Any], Any] | None = None,
        max_bytes: int | None = 2**30,
        device: torch.device | str | None = "cpu",
    ) -> None:
        for name, function in (("condition", condition), ("reduction", reduction)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not a {type(function).__name__}.")
        if max_bytes is not None and not max_bytes > 0:
            raise ValueError(f"max_bytes must be above 0, or None for no limit, not {max_bytes!r}.")
        chosen = layers(model, names=names, types=types, indices=indices, depth=depth)
        self.bytes = self.dropped = 0
        self._records: dict[str, list[Any]] = {name: [] for name in chosen}
        self._kind, self._condition, self._reduction, self._max_bytes = kind, condition, reduction, max_bytes
        self._device = None if device is None else torch.device(device)
        self._hooks = Hooks(model, chosen, kind, self._record)

    def remove(self) -> None:
        """Stop recording. The records stay."""
        self._hooks.remove()

    def clear(self) -> None:
        self._records = {name: [] for name in self._records}
        self.bytes = self.dropped = 0

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write each layer's list to `<name>.pt`, for `torch.load`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, records in self._records.items():
            torch.save(records, Path(folder) / f"{quote(name, safe='()')}.pt")

    def __getitem__(self, name: str) -> list[Any]:
        return self._records[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _record(self, name: str, _: nn.Module, value: Any) -> None:
        if not self._kind.endswith("gradient") and current_backward() != -1:
            return  # checkpointing runs the forward pass again
        # Selective checkpointing replays operations by their order, so ours must pass it by.
        with torch.no_grad(), without_dispatch_modes():
            if self._condition is None or self._condition(name, value):
                self._keep(self._records[name], value)

    def _keep(self, records: list[Any], value: Any) -> None:
        if self._reduction is not None and records:
            before = _size(records[0])
            # The reduction may work in place, and its result may turn out too large.
            folded = self._reduction(map_tensors(self._copy, records[0]), map_tensors(self._copy, value))
            if self._fits(_size(folded) - before):
                records[0] = folded
        elif self._fits(_size(value)):
            records.append(map_tensors(self._copy, value))

    def _fits(self, more: int) -> bool:
        if self._max_bytes is None or self.bytes + more <= self._max_bytes:
            self.bytes += more
            return True
        if not self.dropped:
            message = "gradlens-otel: the recorder is full at max_bytes=%d, and drops records."
            logger.warning(message, self._max_bytes)
        self.dropped += 1
        return False

    def _copy(self, tensor: Tensor) -> Tensor:
        device = tensor.device if tensor.is_meta else self._device or tensor.device
        return tensor.detach().to(device, copy=True)


def _size(value: Any) -> int:
    return sum(map(bytes_of, tensors_in(value)))
