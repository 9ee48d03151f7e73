"""Finding and replacing the tensors inside arguments and outputs of any shape."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from operator import is_not
from typing import Any

from torch import Tensor

is_present = partial(is_not, None)  # for filter() and map(), which then make no call in Python


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_record(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [found for item in value for found in tensors_in(item)] if isinstance(value, tuple | list) else []


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the same structure with each tensor changed, in the order of `tensors_in`."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            changed[key] = map_tensors(change, item)
        return changed
    if _is_record(value):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(change, getattr(value, field.name, None)))
        return record
    if isinstance(value, tuple | list) and tensors_in(value):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def bytes_of(tensor: Tensor) -> int:
    """What the tensor's elements take in this process: a sparse one's entries, a sharded one's shard."""
    if hasattr(tensor, "_local_tensor"):
        return bytes_of(tensor._local_tensor)
    layout = str(tensor.layout)
    if tensor.is_sparse:
        return bytes_of(tensor._indices()) + bytes_of(tensor._values())
    if layout.endswith(("csr", "bsr")):
        return sum(map(bytes_of, (tensor.crow_indices(), tensor.col_indices(), tensor.values())))
    if layout.endswith(("csc", "bsc")):
        return sum(map(bytes_of, (tensor.ccol_indices(), tensor.row_indices(), tensor.values())))
    return tensor.numel() * tensor.element_size()


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value)
