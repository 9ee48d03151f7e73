"""The loss that a script computed, from what reaches `backward`."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradlens_otel.torch_access.hooks.patches import Patches


class BackwardLosses:
    """Undoes a scaler's factor. `followed` says whether the calling thread is one that trains."""

    def __init__(self, patches: Patches, followed: Callable[[], bool]) -> None:
        self.scaled = False  # the last losses were, so their step ends at the scaler's `update()`
        self._followed = followed
        self._scaler: Any = None  # the one that scaled since the last backward
        self._last: tuple[weakref.ref[Tensor], Tensor] | None = None  # what it gave, and for which loss
        patches.function(torch.amp.GradScaler, "scale", self.scale)

    def of(self, tensors: list[Tensor], plain: bool) -> list[Tensor]:
        """Detached. None, unless the call is `plain`: one that is given gradients does not start from a loss."""
        scaler, self._scaler, self.scaled = self._scaler, None, self._scaler is not None
        last, self._last = self._last, None
        if not plain or scaler is None:
            return [tensor.detach() for tensor in tensors if plain]
        if last is not None and len(tensors) == 1 and tensors[0] is last[0]() and not tensors[0]._version:
            return [last[1]]  # which is finite even if the scaled one is not
        return [tensor.detach() / scaler._scale.to(tensor.device) for tensor in tensors]

    def scale(self, original: Callable[..., Any], scaler: Any, /, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled() and self._followed():
            self._scaler = scaler
            self._last = (weakref.ref(scaled), outputs.detach()) if isinstance(outputs, Tensor) else None
        return scaled
