"""L2 norms of many tensors at once, within 1e-5 of float64 whatever their type, size or magnitude."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import starmap
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.records import Floats
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.copier import Gathered, HostCopier, widest_float

# torch's CPU norm sums in float32, and is 0.4% low at 50M elements. So it gets no more than this at a time.
ROW = 4096
# Elements converted at a time, which bounds the extra memory.
_CHUNK = 1 << 20
# Below this, squares may have underflowed in float32.
_TINY = 1e-13


class Norms:
    """Reads a list of tensors that keep their types and shapes from call to call, as gradients do."""

    def __init__(self, copier: HostCopier) -> None:
        self._copier = copier
        self._count = -1
        self._host: _HostPlan | None = None
        self._devices: list[list[int]] = []
        self._irregular: list[int] = []
        self._empty: list[int] = []  # on a device
        self._on_host: Floats | None = None  # the last call's results
        self._on_devices: list[Tensor] = []

    def total(self) -> float | Tensor:
        """The norm of all that the last call read. It stays on the device, if they are there."""
        counted = [] if self._on_host is None else self._on_host.tolist()
        if (on_host := math.hypot(*counted)) == math.inf:
            on_host = float(np.max(counted))  # hypot lets infinity hide NaN
        if not self._on_devices:
            return on_host
        norms = torch.cat([some.to(self._on_devices[0]) for some in self._on_devices])
        return (norms.dot(norms) + on_host * on_host).sqrt()

    def on_devices(self) -> list[tuple[list[int], Tensor]]:
        """The same norms one by one, in groups with their positions. It is empty if any is on the host."""
        return [] if self._host else list(zip(self._devices, self._on_devices, strict=True))

    def __call__(self, tensors: Sequence[Tensor]) -> Gathered:
        if len(tensors) == self._count and not (self._empty and any(tensors[i].numel() for i in self._empty)):
            try:
                if self._host is None or self._devices or self._irregular:
                    return self._read(tensors)
                self._on_host, finite = self._host.read(tensors)  # the same, made short
                return Gathered(len(tensors), ((self._host.positions, self._on_host),), not finite)
            except (RuntimeError, TypeError) as error:  # a tensor's device, type, size or layout has changed
                pass_on_interrupt(error)
        self._count = -1
        self._plan(tensors)
        self._count = len(tensors)
        return self._read(tensors)

    def _plan(self, tensors: Sequence[Tensor]) -> None:
        self._irregular = [i for i, tensor in enumerate(tensors) if _regular(tensor) is not tensor]
        if self._irregular:
            tensors = [_regular(tensor) for tensor in tensors]
        host, self._empty = [], []
        devices: defaultdict[object, list[int]] = defaultdict(list)
        for position, tensor in enumerate(tensors):
            if copiers.on_host(tensor):
                host.append(position)
            else:
                (devices[tensor.device, tensor.dtype] if tensor.numel() else self._empty).append(position)
        self._host = _HostPlan(tensors, host) if host else None
        self._devices = list(devices.values())

    def _read(self, tensors: Sequence[Tensor]) -> Gathered:
        if self._irregular:
            tensors = list(tensors)
            for position in self._irregular:
                tensors[position] = _regular(tensors[position])
        pieces: list[tuple[Any, Floats]] = []
        finite, self._on_host, self._on_devices = True, None, []
        if self._host is not None:
            self._on_host, finite = self._host.read(tensors)
            pieces.append((self._host.positions, self._on_host))
        for positions in self._devices:
            group = [tensors[position] for position in positions]
            norms = torch._foreach_norm(group, 2, dtype=widest_float(group[0].device))
            self._on_devices.append(torch.stack(norms))
            pieces.append((positions, self._copier.fetch(self._on_devices[-1])))
        return Gathered(len(tensors), pieces, not finite)


class _HostPlan:
    """Each call to torch costs more than a small tensor's arithmetic, so tensors of one shape share a call.

    The calls write into one buffer. Whatever no longer fits the plan raises, and a new plan is made.
    """

    def __init__(self, tensors: Sequence[Tensor], positions: list[int]) -> None:
        self.positions = positions
        self._other: list[int] = []  # places in `positions`
        alike: defaultdict[object, list[int]] = defaultdict(list)
        large = []
        for place, position in enumerate(positions):
            tensor = tensors[position]
            if tensor.dtype is torch.float64 or (tensor.numel() > ROW and tensor.dtype is not torch.float32):
                self._other.append(place)
            elif tensor.numel() > ROW:
                large.append((place, *divmod(tensor.numel(), ROW)))
            else:
                alike[tensor.shape, tensor.dtype].append(place)
        size = sum(map(len, alike.values())) + sum(rows + bool(tail) for _, rows, tail in large)
        with torch.inference_mode(False):
            buffer = torch.zeros(size, dtype=torch.float32, device="cpu")
        self._partial = buffer.numpy()  # never on a user's tensor, whose storage it would make unresizable
        owners: list[int] = []

        def slots(places: list[int]) -> Tensor:
            owners.extend(places)
            return buffer[len(owners) - len(places) : len(owners)]

        self._singles: list[tuple[int, Tensor]] = []
        self._stacks: list[tuple[Callable[[Sequence[Tensor]], Any], tuple[int, int], Tensor]] = []
        for places in alike.values():
            for start in range(0, len(places), _CHUNK // ROW):
                some = places[start : start + _CHUNK // ROW]
                first = tensors[positions[some[0]]]
                if len(some) > 2 and first.ndim:
                    pick = itemgetter(*(positions[place] for place in some))
                    self._stacks.append((pick, (len(some), first.numel()), slots(some)))
                else:
                    self._singles += [(positions[place], slots([place])[0]) for place in some]
        self._large = [
            (positions[place], rows, slots([place] * rows), slots([place])[0] if tail else None)
            for place, rows, tail in large
        ]
        self._owners = np.array(owners, dtype=np.intp)
        # Of each tensor's slots, if there are few enough for plain Python.
        self._spans: list[slice] | None = None
        if len(positions) <= 32 and size <= 512 and not self._other:
            starts = [owners.index(place) for place in range(len(positions))]
            self._spans = [slice(start, start + owners.count(place)) for place, start in enumerate(starts)]

    def read(self, tensors: Sequence[Tensor]) -> tuple[Floats, bool]:
        """The norms, and whether all are finite."""
        for position, out in self._singles:
            vector_norm(tensors[position], dtype=torch.float32, out=out)
        for pick, shape, out in self._stacks:
            vector_norm(torch.stack(pick(tensors)).reshape(shape), 2, 1, dtype=torch.float32, out=out)
        for position, rows, out, tail in self._large:
            tensor = tensors[position]
            if tail is not None:
                tensor, rest = flat(tensor).tensor_split([rows * ROW])
                vector_norm(rest, out=tail)
            elif not tensor.is_contiguous():
                tensor = flat(tensor)
            vector_norm(tensor.view(rows, ROW), 2, 1, out=out)
        if self._spans is not None:  # between a step's products, each further kind of call misses the cache
            slots = self._partial.tolist()
            few = list(starmap(math.hypot, map(slots.__getitem__, self._spans)))
            if sum(few) < math.inf and min(few) > _TINY:
                return np.array(few), True
        partial = self._partial.astype(np.float64)
        norms: Floats = np.sqrt(np.bincount(self._owners, partial * partial, len(self.positions)))
        for place in self._other:
            tensor = tensors[self.positions[place]]
            norms[place] = _chunked(tensor, torch.promote_types(tensor.dtype, torch.float32))
        if norms[norms.argmin()] > _TINY and norms[norms.argmax()] < math.inf:
            return norms, True
        for place in np.flatnonzero((norms <= _TINY) | np.isinf(norms)).tolist():
            tensor = tensors[self.positions[place]]
            norms[place] = _chunked(tensor, torch.float64) if torch.count_nonzero(tensor) else 0.0
        return norms, bool(np.isfinite(norms).all())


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
