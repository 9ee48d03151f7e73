"""Copies of a model's state, in memory."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from gradlens_otel.tensors import tensors_in


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Snapshots:
    """State dicts of a module or an optimizer, copied to the CPU. With `keep`, only the latest so many stay."""

    def __init__(self, source: Stateful, *, keep: int | None = None) -> None:
        if not hasattr(source, "state_dict"):
            raise TypeError(f"Snapshots needs something with a state_dict(), not a {type(source).__name__}.")
        if keep is not None and keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep}.")
        self._source, self._keep = source, keep
        self._states: list[dict[str, Any]] = []

    def take(self) -> None:
        state = self._source.state_dict()
        copies: dict[int, Tensor] = {id(one): one.detach().to("cpu", copy=True) for one in tensors_in(state)}
        self._states.append(copy.deepcopy(state, copies))
        if self._keep is not None:
            del self._states[: -self._keep]

    def restore(self, index: int = -1) -> None:
        """Load a snapshot into the source. It stays as it is, and can be restored again."""
        # A module copies what it loads, but an optimizer adopts it.
        copies = isinstance(self._source, torch.nn.Module)
        self._source.load_state_dict(self[index] if copies else copy.deepcopy(self[index]))

    def pop(self, index: int = -1) -> dict[str, Any]:
        state = self[index]
        del self._states[index]
        return state

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `0.pt`, `1.pt` and so on, oldest first."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for index, state in enumerate(self._states):
            torch.save(state, Path(folder) / f"{index}.pt")

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no snapshot {index} among the {len(self)} that are kept.")
        return self._states[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)
