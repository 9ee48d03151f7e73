"""Choosing layers by name, type or index."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from gradlens_otel.config import suggestion
from gradlens_otel.torch_access.model.layout import ROOT

_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
}


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside the wrappers of DDP and torch.compile."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS:
            return unwrapped(getattr(module, _WRAPPERS[kind.__name__]))
    return module


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(one, "_orig_mod") or vars(one).get("_compiled_call_impl") for one in model.modules())


def layers(
    model: nn.Module,
    *,
    names: str | Iterable[str] | None = None,
    types: type | Iterable[type] | None = None,
    indices: int | Iterable[int] | None = None,
    depth: int | None = None,
) -> dict[str, nn.Module]:
    """The modules that meet every given criterion, by name and in model order. With none, the innermost ones.

    `names` may hold `*` and `?`. `indices` count among what the other criteria leave. `depth` is an exact level:
    0 is the model, and 1 its children.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    found: dict[str, nn.Module] = {}
    _walk(model, "", found)
    if names is None and types is None and depth is None:
        found = {name: module for name, module in found.items() if next(module.children(), None) is None}
    if names is not None:
        patterns = several(names, str, "names")
        matching = {name for pattern in patterns for name in matches(pattern, found, "layer")}
        found = {name: module for name, module in found.items() if name in matching}
    if types is not None:
        kinds = tuple(several(types, type, "types"))
        found = {name: module for name, module in found.items() if isinstance(module, kinds)}
    if depth is not None:
        found = {name: module for name, module in found.items() if name.count(".") + (name != ROOT) == depth}
    first_names = {id(module): name for name, module in reversed(found.items())}
    chosen = [(name, module) for name, module in found.items() if first_names[id(module)] == name]
    if indices is not None:
        places = several(indices, int, "indices")
        if beyond := [place for place in places if not -len(chosen) <= place < len(chosen)]:
            raise IndexError(f"There is no layer {beyond[0]} among the {len(chosen)} that were chosen.")
        chosen = [chosen[place] for place in sorted({place % len(chosen) for place in places})]
    if not chosen:
        criteria = f"names={names!r}, types={types!r}, indices={indices!r} and depth={depth!r}"
        raise ValueError(f"No layer has {criteria}.")
    return dict(chosen)


def matches(pattern: str, names: Iterable[str], what: str) -> list[str]:
    known = list(names)
    if found := [name for name in known if name == pattern or fnmatchcase(name, pattern)]:
        return found
    hint = suggestion(pattern, known)
    raise ValueError(f"No {what} is called {pattern!r}. {hint if known and len(hint) < 300 else ''}".strip())


def several(given: Any, kind: type, what: str) -> list[Any]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, kind | str) else [given]
    if wrong := [item for item in items if not isinstance(item, kind)]:
        raise TypeError(f"{what} takes one {kind.__name__} or several, not {wrong[0]!r}.")
    return items


def _walk(module: nn.Module, path: str, found: dict[str, nn.Module]) -> None:
    module = found[path or ROOT] = unwrapped(module)
    for name, child in module._modules.items():
        if child is not None:
            _walk(child, f"{path}.{name}" if path else name, found)
