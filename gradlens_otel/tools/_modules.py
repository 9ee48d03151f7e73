"""A module's size and device, and which of its parameters learn."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.tensors import bytes_of, tensors_in
from gradlens_otel.tools._choice import matches, several, unwrapped


def sizeof(value: Any) -> int:
    """Bytes of a tensor, a module's parameters and buffers, an optimizer's state, or a collection of these.

    Tied tensors count once.
    """
    found = _held(value)
    if not found and not isinstance(value, nn.Module | Optimizer | Mapping | list | tuple):
        raise TypeError(f"sizeof() finds no tensors in a {type(value).__name__}.")
    return sum(bytes_of(tensor) for tensor in {_identity(tensor): tensor for tensor in found}.values())


def device(value: Any) -> torch.device:
    """The one device of a module's parameters and buffers, or of some tensors."""
    devices = {tensor.device for tensor in _held(value)}
    if len(devices) != 1:
        where = f"is on {' and '.join(sorted(map(str, devices)))}" if devices else "holds no tensors"
        raise ValueError(f"This {type(value).__name__} {where}, so it has no one device.")
    return devices.pop()


@contextmanager
def on_device(module: nn.Module, target: torch.device | str | int) -> Iterator[nn.Module]:
    """Move a module for the length of a `with` block."""
    home = device(module)
    if torch.device(target).type == "meta" != home.type:
        raise ValueError("The meta device holds no values, so the module could not come back.")
    try:
        yield module.to(target)
    finally:
        module.to(home)


def freeze(module: nn.Module, names: str | Iterable[str] | None = None) -> list[str]:
    """Stop parameters from learning: all, or those with names like `encoder.*` or `*.bias`. Gives their names.

    Their gradients are dropped too, or an optimizer would go on applying them.
    """
    chosen = _parameters(module, names)
    for parameter in chosen.values():
        parameter.requires_grad_(False).grad = None
    return list(chosen)


def unfreeze(module: nn.Module, names: str | Iterable[str] | None = None) -> list[str]:
    """Let parameters learn, chosen as for `freeze`. Integer ones cannot, and are left out."""
    named = _parameters(module, names).items()
    chosen = {name: one for name, one in named if one.is_floating_point() or one.is_complex()}
    for parameter in chosen.values():
        parameter.requires_grad_(True)
    return list(chosen)


def _parameters(module: nn.Module, names: str | Iterable[str] | None) -> dict[str, nn.Parameter]:
    every = dict(unwrapped(module).named_parameters(remove_duplicate=False))
    if names is None:
        return every
    chosen: set[str] = set()
    for pattern in several(names, str, "names"):
        inside = [name for name in every if name.startswith(f"{pattern}.")]  # a layer stands for its own
        chosen.update(inside or matches(pattern, every, "parameter"))
    return {name: parameter for name, parameter in every.items() if name in chosen}


def _held(value: Any) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return [one for one in (*value.parameters(), *value.buffers()) if not nn.parameter.is_lazy(one)]
    if isinstance(value, Optimizer):
        value = value.state
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [one for item in items for one in _held(item)]
    return tensors_in(value)


def _identity(tensor: Tensor) -> object:
    """A state dict has a tensor of its own for each name of a tied weight."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()
