"""L2 norms of many tensors at once, within 1e-5 of float64 whatever their type, size or magnitude."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradlens_otel.collectors import courier as couriers
from gradlens_otel.collectors.courier import Courier, Gathered, widest_float
from gradlens_otel.records import Floats

# torch's CPU norm sums in float32, and is 0.4% low at 50M elements. So it gets no more than this at a time.
ROW = 4096
# Elements converted at a time, which bounds the extra memory.
_CHUNK = 1 << 20
# Below this, squares may have underflowed in float32.
_TINY = 1e-13


class Norms:
    """Reads a list of tensors that keep their types and shapes from call to call, as gradients do."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._key: object = None
        self._host: _HostPlan | None = None
        self._devices: list[list[int]] = []
        self._irregular: list[int] = []

    def __call__(self, tensors: Sequence[Tensor]) -> Gathered:
        key = ([tensor.dtype for tensor in tensors], tensors[0].device if tensors else None)
        if key == self._key:
            try:
                return self._read(tensors)
            except (RuntimeError, TypeError):
                pass  # a tensor has moved, been resized or become sparse
        self._plan(tensors)
        self._key = key
        return self._read(tensors)

    def _plan(self, tensors: Sequence[Tensor]) -> None:
        self._irregular = [i for i, tensor in enumerate(tensors) if _regular(tensor) is not tensor]
        if self._irregular:
            tensors = [_regular(tensor) for tensor in tensors]
        host, devices = [], defaultdict(list)
        for position, tensor in enumerate(tensors):
            if couriers.on_host(tensor):
                host.append(position)
            elif tensor.numel():
                devices[tensor.device, tensor.dtype].append(position)
        self._host = _HostPlan(tensors, host) if host else None
        self._devices = list(devices.values())

    def _read(self, tensors: Sequence[Tensor]) -> Gathered:
        if self._irregular:
            tensors = list(tensors)
            for position in self._irregular:
                tensors[position] = _regular(tensors[position])
        pieces: list[tuple[Any, Floats]] = []
        if self._host is not None:
            pieces.append((self._host.positions, self._host.read(tensors)))
        for positions in self._devices:
            group = [tensors[position] for position in positions]
            norms = torch._foreach_norm(group, 2, dtype=widest_float(group[0].device))
            pieces.append((positions, self._courier.fetch(torch.stack(norms))))
        return Gathered(len(tensors), pieces)


class _HostPlan:
    """Small float32 tensors go through one call, large ones row by row, and the rest one at a time."""

    def __init__(self, tensors: Sequence[Tensor], positions: list[int]) -> None:
        self.positions = positions
        self._small: list[int] = []
        self._large: list[tuple[int, int]] = []  # position, and the elements past the last whole row
        self._other: list[int] = []  # places in `positions`
        owners: list[int] = []
        tail_owners: list[int] = []
        row_owners: list[int] = []
        for place, position in enumerate(positions):
            tensor = tensors[position]
            if tensor.dtype is not torch.float32:
                self._other.append(place)
            elif tensor.numel() <= ROW:
                self._small.append(position)
                owners.append(place)
            else:
                rows, tail = divmod(tensor.numel(), ROW)
                self._large.append((position, tail))
                row_owners += [place] * rows
                tail_owners += [place] * bool(tail)
        self._owners = np.array(owners + tail_owners + row_owners, dtype=np.intp)

    def read(self, tensors: Sequence[Tensor]) -> Floats:
        small = [tensors[position] for position in self._small]
        partial = []
        for position, tail in self._large:
            tensor = tensors[position]
            if tail or not tensor.is_contiguous():
                tensor = flat(tensor)
            if tail:
                small.append(tensor[-tail:])
                tensor = tensor[:-tail]
            partial.append(vector_norm(tensor.view(-1, ROW), 2, 1))
        if small:
            partial.insert(0, torch.stack(torch._foreach_norm(small)))
        if partial:
            # numpy() makes a storage unresizable for good, so it is called on our own tensors only.
            squares = np.square(torch.cat(partial).numpy(), dtype=np.float64)
            if len(squares) != len(self._owners):
                raise RuntimeError("a tensor has changed its size")
            norms = np.sqrt(np.bincount(self._owners, squares, len(self.positions)))
        else:
            norms = np.zeros(len(self.positions))
        for place in self._other:
            tensor = tensors[self.positions[place]]
            norms[place] = _chunked(tensor, torch.promote_types(tensor.dtype, torch.float32))
        if not (norms.min() > _TINY and norms.max() < math.inf):
            for place in np.flatnonzero((norms <= _TINY) | np.isinf(norms)).tolist():
                tensor = tensors[self.positions[place]]
                norms[place] = _chunked(tensor, torch.float64) if torch.count_nonzero(tensor) else 0.0
        return norms


def _regular(tensor: Tensor) -> Tensor:
    """A dense real tensor with the same norm."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.layout is not torch.strided:
        tensor = tensor.values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor


def flat(tensor: Tensor) -> Tensor:
    """The elements in memory order, with no copy for layouts such as channels_last."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _chunked(tensor: Tensor, dtype: torch.dtype) -> float:
    if tensor.numel() <= ROW:
        return float(vector_norm(tensor, dtype=dtype))
    partial = []
    for chunk in flat(tensor).split(_CHUNK):
        whole = len(chunk) - len(chunk) % ROW
        partial.append(vector_norm(chunk[:whole].view(-1, ROW), dim=1, dtype=dtype))
        partial.append(vector_norm(chunk[whole:], dtype=dtype).reshape(1))
    return float(vector_norm(torch.cat(partial), dtype=torch.float64))
