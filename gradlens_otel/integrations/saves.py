"""Notes a call of `torch.save` as a checkpoint, if it holds the weights as they are now."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn

_DEPTH, _MOST = 3, 10_000  # levels and tensors that are searched


def checkpoint_path(roots: list[nn.Module], obj: object, f: Any, *_: object, **__: object) -> str | None:
    """Takes the arguments of `torch.save`. A copy of the weights may be of any age, so it is no checkpoint."""
    path = f if isinstance(f, str | bytes | os.PathLike) else getattr(f, "name", None)
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    own = {_place(parameter) for root in roots for parameter in root.parameters()} - {0}
    return (
        os.fsdecode(path)
        if any(_place(tensor) in own for tensor in islice(_tensors(obj, _DEPTH), _MOST))
        else None
    )


def _place(tensor: Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse else 0


def _tensors(saved: object, depth: int) -> Iterator[Tensor]:
    if isinstance(saved, Tensor):
        yield saved
    elif isinstance(saved, nn.Module):
        yield from saved.parameters()
    elif depth and isinstance(saved, Mapping | list | tuple):
        for inner in saved.values() if isinstance(saved, Mapping) else saved[:10]:
            yield from _tensors(inner, depth - 1)
