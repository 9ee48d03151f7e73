"""A look at a batch: three numbers for each row of each tensor. Samples stay on the training thread."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlens_otel.records import Floats, Operation
from gradlens_otel.tensors import tensors_in
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.copier import HostCopier
from gradlens_otel.torch_access.draws import Unordered
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes

_MOST_TENSORS, _MOST_ROWS = 16, 1 << 16
_MARKED = 64  # elements of a row that go into its mark
_ROUTINE_ELEMENTS = 1 << 18  # of a tensor, in a look that only learns what is usual


@dataclass(slots=True)
class Held:
    """A batch as a loader gave it, or the arguments of the model's call."""

    tensors: dict[Any, Tensor]  # by key or position
    places: Any = None  # as the sampler drew them
    source: int = 0  # the id of the loader's iterator
    size: int = 0  # in bytes


class Rows(NamedTuple):
    """One tensor's."""

    name: str
    floating: bool
    width: int
    values: Floats  # each row's least value, then each one's greatest, then a mark of each one's content


class Glimpse(NamedTuple):
    tensors: list[Rows]
    indices: tuple[int, ...] | None
    loaded: bool
    content: dict[str, Tensor] | None  # only for `save_batches`
    ordered: bool = True  # the rows are in the order of the indices


class Look(NamedTuple):
    step: int
    batches: list[Glimpse]
    unusual: bool = False  # the step's loss or gradient
    nonfinite: bool = False
    own: bool = False  # this rank's own pass went bad
    operation: Operation | None = None
    loss_before: float | None = None  # of the step before
    sure: bool = True  # that these are the step's batches, and not ones that were fetched ahead


def named_tensors(batch: object) -> dict[Any, Tensor]:
    """The slow way, for a batch that is no flat list or dict of tensors."""
    items = (
        batch.items()
        if isinstance(batch, Mapping)
        else enumerate(batch if isinstance(batch, list | tuple) else [batch])
    )
    found = {}
    for key, item in items:
        inner = tensors_in(item)[:_MOST_TENSORS]
        for place, tensor in enumerate(inner):
            if (
                type(tensor) is Tensor
                and tensor.grad_fn is None
                and tensor.layout is torch.strided
                and not tensor.is_nested
            ):
                found[key if len(inner) == 1 else f"{key}.{place}"] = tensor
    return found


@no_grad_no_modes
def look_at(held: Held, copier: HostCopier, whole: bool, keep: bool) -> Glimpse:
    indices, noun = _indices(held.places), "item" if held.source else "argument"
    tensors = {key: one for key, one in list(held.tensors.items())[:_MOST_TENSORS] if _is_plain(one)}
    count = next((one.size(0) for one in tensors.values()), 0)
    if indices and any(len(indices) in one.shape[:2] for one in tensors.values()):
        count = len(indices)
    found = []
    for key, tensor in tensors.items():
        if count in tensor.shape[:2] and count <= _MOST_ROWS:
            rows = tensor.detach().movedim(tensor.shape.index(count), 0)
            name = f"{noun} {key}" if isinstance(key, int) else repr(str(key)[:60])
            found.append(
                Rows(name, tensor.is_floating_point(), rows[0].numel(), copier.fetch(_figures(rows, whole)))
            )
    content = {str(key): one.detach().cpu().clone() for key, one in held.tensors.items()} if keep else None
    return Glimpse(found, indices, bool(held.source), content, type(held.places) is not Unordered)


def _figures(rows: Tensor, whole: bool) -> Tensor:
    """No copy of the rows is made. Every look gives the same marks, so those are of the first rows only."""
    wide, first = copiers.widest_float(rows.device), max(1, _ROUTINE_ELEMENTS // rows[0].numel())
    rows = rows if whole else rows[:first]
    rows = rows.unsqueeze(1) if rows.ndim == 1 else rows
    some, others = rows[:first].flatten(1), tuple(range(1, rows.ndim))
    some = some[:, :: -(-some.size(1) // _MARKED)].to(wide)
    marks = (some * _weights(some.size(1), wide, rows.device)).nansum(1)
    if len(marks) < len(rows):
        marks = torch.cat([marks, marks.new_full((len(rows) - len(marks),), torch.nan)])
    return torch.cat([rows.amin(others).to(wide), rows.amax(others).to(wide), marks])


@cache
def _weights(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(2, count + 2, dtype=dtype, device=device).sin()


def _is_plain(tensor: Tensor) -> bool:
    kinds = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    numbers = tensor.dtype in kinds or (tensor.is_floating_point() and tensor.element_size() > 1)
    return (
        numbers
        and not tensor.is_nested
        and tensor.ndim > 0
        and tensor.numel() > 0
        and copiers.is_readable(tensor)
    )


def _indices(places: Any) -> tuple[int, ...] | None:
    """An iterable dataset has none, and keys that are no numbers may be content."""
    if hasattr(places, "tolist") and getattr(places, "is_cpu", True):
        places = places.tolist()
    places = places if isinstance(places, list | tuple | range) else [places]
    return (
        tuple(map(int, places))
        if all(issubclass(kind, Integral) for kind in set(map(type, places)))
        else None
    )
