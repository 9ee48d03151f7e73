"""Brings small tensors to the host without ever waiting for a device."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gradlens_otel.records import Floats
from gradlens_otel.torch_access.hooks.internals import is_capturing

# A buffer holds this until its copy arrives. Asking CUDA instead, even from another thread, would break a
# graph capture in progress; so would freeing a pinned buffer, which is why they are reused.
_NOT_YET = np.float32(-1.2345678e-37)


# Whether a tensor's values can be looked at with no wait. Ask it through this module, where tests replace it.
on_host: Callable[[torch.Tensor], bool] = attrgetter("is_cpu")


def gpus_of(tensors: Iterable[torch.Tensor]) -> frozenset[int]:
    return frozenset(tensor.device.index for tensor in tensors if tensor.is_cuda)


def is_readable(tensor: torch.Tensor) -> bool:
    """Meta tensors have no values, and reading a lazy backend's would cut its graph."""
    return tensor.is_cpu or tensor.device.type not in ("meta", "xla", "lazy")


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


class Capturing(ValueError):
    """The value is not computed yet, and asking for it would become part of a CUDA graph."""


class Gathered(NamedTuple):
    """One float for each of some tensors, in pieces from several devices."""

    size: int
    pieces: Sequence[tuple[Any, Floats]]  # positions, and the values that belong there
    known_nonfinite: bool = False  # only what is on the host can be known at once

    def values(self) -> Floats:
        if len(self.pieces) == 1 and len(self.pieces[0][1]) == self.size:
            return self.pieces[0][1]
        values = np.zeros(self.size)
        for positions, piece in self.pieces:
            values[positions] = piece
        return values


class _Buffer(NamedTuple):
    tensor: torch.Tensor
    array: NDArray[Any]


class HostCopier:
    """`fetch` gives an array at once. It is filled when `landed` has reached what `sent` was after the call."""

    def __init__(self) -> None:
        self.sent = 0
        self.landed = 0
        self._moved = 0.0  # when a copy last landed, or was sent with none before it
        self._in_flight: deque[tuple[_Buffer, Floats]] = deque()
        self._spare: defaultdict[tuple[int, torch.dtype], deque[_Buffer]] = defaultdict(deque)
        self._landing = Lock()

    @property
    def waiting_since(self) -> float | None:
        """The device's last sign of life, while it has work of ours. The host may have run far ahead of it."""
        return self._moved if self._in_flight else None

    def fetch(self, tensor: torch.Tensor) -> Floats:
        """Copy out a flat tensor that needs no gradient and that nobody else holds. Not during a capture."""
        if on_host(tensor):
            if tensor.dtype is torch.bfloat16:
                tensor = tensor.float()
            return tensor.numpy().astype(np.float64)
        size, dtype = tensor.numel(), widest_float(tensor.device)
        key = (1 << size.bit_length(), dtype)
        if self._spare[key]:
            buffer = self._spare[key].pop()
        else:
            with torch.inference_mode(False):
                host = torch.empty(key[0], dtype=dtype, device="cpu", pin_memory=tensor.is_cuda)
            buffer = _Buffer(host, host.numpy())
        buffer.array[:size] = _NOT_YET
        buffer.tensor[:size].copy_(tensor.to(dtype), non_blocking=True)
        values = np.full(size, np.nan)
        if not self._in_flight:
            self._moved = time.monotonic()
        self._in_flight.append((buffer, values))
        self.sent += 1
        return values

    def gather(self, scalars: Sequence[torch.Tensor]) -> Gathered:
        """Fetch many 0-d tensors, with one copy for each device and type."""
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for position, scalar in enumerate(scalars):
            groups[scalar.device, scalar.dtype].append(position)
        pieces = [(group, self.fetch(torch.stack([scalars[i] for i in group]))) for group in groups.values()]
        return Gathered(len(scalars), pieces)

    def number(self, value: object) -> float | Floats:
        """A user's number or one-element tensor, as `settle` takes it."""
        if not isinstance(value, torch.Tensor):
            if isinstance(value, str | bytes):
                raise TypeError(f"{value[:40]!r} is not a number")
            return float(value)  # type: ignore[arg-type]
        if value.numel() != 1:
            raise ValueError(f"a tensor of shape {tuple(value.shape)} is not one number")
        if on_host(value):
            return float(value.item())
        if not is_readable(value):
            raise ValueError(f"a tensor on {value.device} cannot be read")
        if is_capturing():  # which a pinned allocation would end, and whose replays would repeat the copy
            raise Capturing("a CUDA graph is being captured")
        return self.fetch(value.detach().reshape(1))

    def land(self) -> None:
        """Fill the arrays whose copies have arrived. Calls no device, and never blocks."""
        held: list[bool] = []
        try:
            if self._in_flight:
                # In one call, so that no interrupt comes between taking the lock and noting that.
                held += filter(None, map(self._landing.acquire, [False]))
            while held and self._in_flight:
                buffer, values = self._in_flight[0]
                arrived = buffer.array[: len(values)]
                if (arrived == _NOT_YET).any():
                    return
                values[:], self._moved = arrived, time.monotonic()
                self._in_flight.popleft()
                self._spare[len(buffer.array), buffer.tensor.dtype].append(buffer)
                self.landed += 1
        finally:
            if held:
                self._landing.release()


def settle(number: float | Floats) -> float:
    """The value of what `HostCopier.number` gave, once it has landed."""
    return number if isinstance(number, float) else float(number[0])
