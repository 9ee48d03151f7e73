"""Says in which module an autograd node was made, by the parameters that were used just before and after it."""

import dis
import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradlens_otel.torch_access.model.layout import ROOT, Layout

_MOST_NODES = 50_000
_ON_A_WEIGHT = ("T", "Transpose", "View", "ToCopy", "Expand", "Unsqueeze")
# What a forward() may call an operation, beside its own name.
_WORDS = {
    "Div": ("/", "/=", "normalize"),
    "Mul": ("*", "*="),
    "Pow": ("**", "square"),
    "Mm": ("@", "matmul"),
    "Bmm": ("@", "matmul", "einsum"),
    "SafeSoftmax": ("scaled_dot_product_attention",),
    "NllLoss": ("cross_entropy", "loss_function"),
}


class Place(NamedTuple):
    layer: str | None  # None if no module is singled out, as for the loss function
    after: str | None  # the last layer with parameters that ran before it
    is_last: bool  # no such layer ran after it


def graph_of(loss: Tensor) -> list[Any]:
    """Parameters first, and then in the order of the forward pass. Empty if it is too large to search."""
    found: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(found)
    for node in found:
        more = set(inputs_of(node)) - seen
        seen |= more
        found += more
        if len(found) > _MOST_NODES:
            return []
    return sorted(found, key=lambda node: -1 if hasattr(node, "variable") else node._sequence_nr())


def inputs_of(node: Any) -> list[Any]:
    return [one for one, _ in node.next_functions if one is not None]


def short_name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0].removesuffix("WithSizes")


def place_of(node: Any, nodes: list[Any], layout: Layout) -> Place:
    if short_name(node) in ("CompiledFunction", "CheckpointFunction"):  # which hold many layers
        return Place(None, None, False)
    at = nodes.index(node)
    before = next(filter(None, (_layer_of(one, layout) for one in reversed(nodes[:at]))), None)
    after = next(filter(None, (_layer_of(one, layout) for one in nodes[at + 1 :])), None)
    layer = _layer_of(node, layout) or _between(node, before, after, layout)
    return Place(layer, None if before == ROOT else before, after is None)


def _layer_of(node: Any, layout: Layout) -> str | None:
    """Whose parameter it takes."""
    for one in inputs_of(node):
        while short_name(one) in _ON_A_WEIGHT and inputs_of(one):
            one = inputs_of(one)[0]
        if hasattr(one, "variable") and (positions := layout.members(one.variable)):
            return layout.names.layers[int(layout.names.owners[positions[0]])]
    return None


def _between(node: Any, before: str | None, after: str | None, layout: Layout) -> str | None:
    """A module that lies between the two layers or holds one, and whose code speaks of the operation."""
    modules = dict(layout.modules.values())
    paths = list(modules)
    first = paths.index(before) + 1 if before in modules else 0
    last = paths.index(after) if after in modules else len(paths)
    bare = [path for path in paths[first:last] if next(modules[path].parameters(), None) is None]
    holders = [path for path in paths if _holds(path, before) or _holds(path, after)]
    holders.sort(key=lambda path: (path == ROOT, -path.count(".")))
    shared = [path for path in holders if _holds(path, before) and _holds(path, after)]
    if shared:  # what lies further out called them both, and did nothing in between
        holders = holders[: holders.index(shared[0]) + 1]
    name = short_name(node)
    if speaking := [path for path in (*bare, *holders) if _speaks_of(modules[path], name)]:
        return speaking[0]
    own = [path for path in bare if not type(modules[path]).__module__.startswith("torch.nn.")]
    if len(own) == 1 and after is not None:
        return own[0]
    return shared[0] if shared and shared[0] != ROOT else None


def _holds(path: str, layer: str | None) -> bool:
    return layer is not None and (path == ROOT or f"{layer}.".startswith(f"{path}."))


def _speaks_of(module: nn.Module, name: str) -> bool:
    code = (
        getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if "forward" in dir(type(module))
        else None
    )
    if code is None:
        return False
    words = {word.replace("_", "") for word in code.co_names} | set(code.co_names)
    words |= {one.argrepr for one in dis.get_instructions(code) if one.opname == "BINARY_OP"}
    return not words.isdisjoint((name.lower(), *_WORDS.get(name, ())))
