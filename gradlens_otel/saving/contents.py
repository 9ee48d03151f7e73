"""What is in an object that is being saved: the model's present weights, an optimizer's state, or neither."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes

_DEPTH, _MOST = 3, 10_000  # levels and objects that are searched
_COMPARED, _ELEMENTS = 100, 64  # tensors of a copy, and elements of each
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")  # parts of a name that scripts strip


def has_optimizer(saved: object) -> bool:
    return any(
        isinstance(one, Optimizer) or (isinstance(one, Mapping) and "param_groups" in one)
        for one in _parts(saved)
    )


@no_grad_no_modes
def has_weights(saved: object, roots: Sequence[nn.Module]) -> bool:
    """Whether it holds the weights as they are now. A copy may be of any age, so it is compared."""
    parts = _parts(saved)
    modules = {id(module) for root in roots for module in root.modules()}
    if any(id(inner) in modules for one in parts if isinstance(one, nn.Module) for inner in one.modules()):
        return True
    places = {_place(parameter) for root in roots for parameter in root.parameters()} - {0}
    if any(_place(one) in places for one in parts if isinstance(one, Tensor)):
        return True
    return any(_is_copy(one, root) for one in parts if isinstance(one, Mapping) for root in roots)


def _parts(saved: object) -> list[object]:
    def walk(one: object, depth: int) -> Iterator[object]:
        yield one
        if depth and isinstance(one, Mapping | list | tuple):
            for inner in one.values() if isinstance(one, Mapping) else one[:10]:
                yield from walk(inner, depth - 1)

    return list(islice(walk(saved, _DEPTH), _MOST))


def _place(tensor: Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse else 0


def _is_copy(saved: Mapping[Any, object], root: nn.Module) -> bool:
    named = {_bare(str(name)): one for name, one in saved.items() if isinstance(one, Tensor) and one.ndim}
    if not named:
        return False
    pairs = [
        (live, copy)
        for name, live in root.named_parameters()
        if live.requires_grad and (copy := named.get(_bare(name))) is not None and copy.shape == live.shape
    ]
    return bool(pairs) and all(_agree(*pair) for pair in pairs[:: -(-len(pairs) // _COMPARED)])


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _agree(live: Any, copy: Any) -> bool:
    """The first rank's shard of a DTensor is the corner of the whole."""
    live, copy = (one.to_local() if hasattr(one, "to_local") else one for one in (live, copy))
    copy = copy[tuple(map(slice, live.shape))]
    places = torch.arange(0, live.numel(), max(1, live.numel() // _ELEMENTS))
    ours, theirs = (one.take(places.to(one.device)).cpu() for one in (live, copy))
    return torch.allclose(ours.to(theirs.dtype), theirs, rtol=0, atol=0, equal_nan=True)
