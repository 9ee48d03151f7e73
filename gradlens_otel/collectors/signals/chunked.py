"""What of a layer can be measured, and reductions whose extra memory is bounded: a run leaves a GPU no room.

On CUDA, `count_nonzero` takes 9 bytes for each element, and most operations copy a tensor to widen it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from gradlens_otel.torch_access.copier import is_readable, widest_float

PIECE = 1 << 21  # elements
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def unit_axis(module: nn.Module, fed: Tensor) -> int | None:
    """The axis of a layer's input along which its units lie; None for other kinds of module."""
    if isinstance(module, CONVOLUTIONS):
        return fed.ndim - len(module.kernel_size) - 1
    return fed.ndim - 1 if is_linear(module) else None


def is_linear(module: object) -> bool:
    """Transformers' Conv1D is a linear layer with its weight transposed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def measurable(value: Any) -> Tensor | None:
    """The tensor to measure in a module's input or output: the value itself, or the first thing in it."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list) and value:
        value = value[0]
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
        return None
    usable = value.is_floating_point() and value.element_size() > 1 and value.numel() and is_readable(value)
    return value if usable else None


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views that hold each element once, and at most `PIECE` of them, however the tensor is laid out."""
    if tensor.numel() <= PIECE:
        yield tensor
        return
    outermost = max((axis for axis in range(tensor.ndim) if tensor.size(axis) > 1), key=tensor.stride)
    for part in tensor.split(max(1, PIECE * tensor.size(outermost) // tensor.numel()), outermost):
        yield from pieces(part)


def count(test: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Of the elements that pass `test`."""
    counts = [torch.count_nonzero(test(piece)) for piece in pieces(tensor)]
    return counts[0] if len(counts) == 1 else torch.stack(counts).sum()


def nonzero(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Counts along `axes`, as floats, and in one pass. Only the longest is summed in single precision."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    counts: Tensor = vector_norm(tensor, 0, max(axes, key=tensor.size), keepdim=True, dtype=dtype)
    return counts.sum(list(axes), dtype=widest_float(tensor.device))


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest. `aminmax` copies a tensor that is not contiguous."""
    return torch.aminmax(tensor) if tensor.is_contiguous() else (tensor.amin(), tensor.amax())


def wide_norm(tensor: Tensor) -> Tensor:
    """In the widest type, which squares of 1e-25 or 1e20 need."""
    dtype = widest_float(tensor.device)
    norm: Tensor = vector_norm(torch.stack([vector_norm(piece, dtype=dtype) for piece in pieces(tensor)]))
    return norm


def variance_and_mean(tensor: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """Of `tensor / unit`, in the type of `unit`."""
    if tensor.numel() <= PIECE:
        return torch.var_mean(tensor.to(unit.dtype) / unit, correction=0)
    parts = [(piece.numel() / tensor.numel(), *variance_and_mean(piece, unit)) for piece in pieces(tensor)]
    mean = torch.stack([share * own for share, _, own in parts]).sum()
    spreads = [share * (variance + (own - mean).square()) for share, variance, own in parts]
    return torch.stack(spreads).sum(), mean
