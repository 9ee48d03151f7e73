"""Finds the operation that first gave NaN or infinity, from what a loss's graph has saved. Nothing runs again."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlens_otel.records import Operation
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes
from gradlens_otel.torch_access.model.layout import Layout
from gradlens_otel.torch_access.node_places import graph_of, inputs_of, place_of, short_name

_RESULTS = ("result", "output", "logsumexp", "running", "total_weight")  # saved, and no operands
_OPAQUE = ("CompiledFunction", "CheckpointFunction")
# These hand a bad value on, and make none.
_HARMLESS = {
    *(
        "View",
        "UnsafeView",
        "Reshape",
        "ReshapeAlias",
        "T",
        "Transpose",
        "Permute",
        "Expand",
        "Clone",
        "Alias",
    ),
    *(
        "Squeeze",
        "Unsqueeze",
        "Slice",
        "Select",
        "Split",
        "Unbind",
        "Cat",
        "Stack",
        "Index",
        "Gather",
        "ToCopy",
    ),
    *("Add", "Sub", "Rsub", "Neg", "Abs", "Sum", "Mean", "Max", "Amax", "Where", "MaskedFill", "Clamp"),
    *("Relu", "LeakyRelu", "Gelu", "Silu", "Tanh", "Sigmoid", "NativeDropout", "AccumulateGrad", "Embedding"),
}
_MASKS = ("MaskedFill", "Where", "IndexPut", "CopySlices", "Scatter")
_LARGE = 100.0  # a factor that can make a product overflow
# Whether an operation that does not save its result fails on its operands.
_FAILS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "Div": lambda saved: not _is_finite(saved.get("self", 1.0) / saved["other"]),
    "Mul": lambda saved: max(float(one.abs().max()) for one in saved.values()) > _LARGE,
    "Pow": lambda saved: not _is_finite(saved["self"] ** saved["exponent"]),
    "NllLoss": lambda saved: _has_no_label(saved),
    "NllLoss2D": lambda saved: _has_no_label(saved),
    **{
        name: lambda saved, name=name: not _is_finite(getattr(torch, name.lower())(saved["self"]))
        for name in ("Log", "Log2", "Log10", "Log1P", "Acos", "Asin", "Atanh", "Acosh")
    },
}
# Those whose slope is infinite where their value is finite, the likeliest first.
_STEEP = ("Sqrt", "Acos", "Asin", "Acosh", "Pow", "Std", "Atan2", "Log", "Rsqrt", "Div", "Exp")


class _Operands(NamedTuple):
    values: dict[str, Any]
    hidden: bool  # some lie behind hooks, and unpacking those would run the user's code


@no_grad_no_modes
def in_forward(loss: Tensor, layout: Layout) -> Operation | None:
    """Call before the backward pass of a loss that is not finite. None if the graph does not single one out."""
    nodes = graph_of(loss)
    finite, hidden = {loss.grad_fn: False}, set()
    for node in nodes:
        saved = _saved_by(node)
        if saved.hidden:
            hidden.add(node)
        for value in saved.values.values():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                finite[value.grad_fn] = finite.get(value.grad_fn, True) and _is_finite(value)
    # A mask's infinity that ends in finite values is no trouble, so the search stops at those.
    reached = _upstream(loss.grad_fn, lambda node: not finite.get(node))
    if not nodes or not all(_is_finite(node.variable) for node in reached if hasattr(node, "variable")):
        return None
    seen = next(node for node in nodes if node in reached and node in finite)
    unseen = _upstream(seen, lambda node: node not in finite)
    if hidden & unseen:
        return None
    suspects = [node for node in nodes if node in unseen]
    node, outside = _culprit(suspects, lambda one: place_of(one, nodes, layout).is_last)
    place = place_of(node, nodes, layout)
    return Operation(node.name(), place.layer, place.after, outside=outside, half=_is_half(node))


@no_grad_no_modes
def in_backward(loss: Tensor, layout: Layout, reduced: bool) -> Operation | None:
    """Call as a pass ends whose loss was finite and whose gradient is not. The graph has only its shape left.

    The operation lies behind every bad gradient and no sound one. If gradients were `reduced` and all are bad,
    another rank's forward pass explains that as well.
    """
    nodes = graph_of(loss)
    behind: dict[Any, int] = {}  # the parameters that each node depends on, as bits
    bad = 0
    for number, node in enumerate(one for one in nodes if hasattr(one, "variable")):
        if node.variable.grad is not None:
            behind[node] = 1 << number
            bad |= (not _is_finite(node.variable.grad)) << number
    for node in nodes:
        for earlier in inputs_of(node):
            behind[node] = behind.get(node, 0) | behind.get(earlier, 0)
    if not bad or (reduced and behind.get(loss.grad_fn) == bad):
        return None
    suspects = [node for node in nodes if behind.get(node) == bad and _is_steep(node)]
    if not suspects:
        return None
    node = min(suspects, key=lambda one: _STEEP.index(short_name(one)))
    place = place_of(node, nodes, layout)
    return Operation(node.name(), place.layer, place.after, backward=True)


def _culprit(suspects: list[Any], is_last: Callable[[Any], bool]) -> tuple[Any, bool]:
    """Of the nodes between the last values seen finite and the first seen bad. True if it was fed the trouble."""
    possible = []
    for node in suspects:
        name, saved = short_name(node), _saved_by(node).values
        if any(_is_bad_data(key, value) for key, value in saved.items()):
            return node, True
        try:
            fails = bool(_FAILS[name](saved))
        except (KeyError, ValueError, AttributeError):  # it has no rule, or has not saved what that needs
            fails = None
        if fails and name != "Mul":
            return node, name.startswith("NllLoss")
        takes_target = name in ("Sub", "Rsub") and len(inputs_of(node)) < len(node.next_functions)
        if takes_target and is_last(node):
            possible.append((node, True))
        elif fails or (fails is None and name not in _HARMLESS):
            possible.append((node, False))
    if not any(map(_may_mask, suspects)):  # then a softmax only hands on what has overflowed
        possible = [one for one in possible if not short_name(one[0]).endswith("Softmax")] or possible
    return possible[-1] if possible else (suspects[-1], False)


def _may_mask(node: Any) -> bool:
    name, constant = short_name(node), len(inputs_of(node)) < len(node.next_functions)
    return name in _MASKS or (constant and name in ("Add", "Baddbmm"))


def _is_half(node: Any) -> bool:
    return any(getattr(one, "dtype", None) is torch.float16 for one in getattr(node, "_input_metadata", ()))


def _saved_by(node: Any) -> _Operands:
    values, hidden = {}, False
    for name in _saved_names(node):
        raw = getattr(node, f"_raw_saved_{name}", None)
        if isinstance(raw, tuple | list):
            continue
        try:
            if (
                raw is not None and getattr(raw, "unpack_hook", True) is not None
            ):  # an older torch does not say
                hidden = True
            elif (value := getattr(node, f"_saved_{name}")) is not None:
                values[name] = value
        except RuntimeError:  # it was freed or overwritten, which backward is about to tell the user
            hidden = True
    return _Operands(values, hidden)


def _saved_names(node: Any) -> Iterator[str]:
    if short_name(node) not in _OPAQUE:
        yield from (name.removeprefix("_saved_") for name in dir(node) if name.startswith("_saved_"))


def _upstream(start: Any, wanted: Callable[[Any], bool]) -> set[Any]:
    found, seen = [start] if start is not None else [], {start}
    for node in found:
        more = {one for one in inputs_of(node) if one not in seen and wanted(one)}
        seen |= more
        found += more
    return set(found)


def _is_bad_data(name: str, value: object) -> bool:
    if not isinstance(value, Tensor) or value.requires_grad or name.startswith(_RESULTS):
        return False
    return not ("mask" in name or name == "attn_bias" or _is_finite(value))


def _has_no_label(saved: dict[str, Any]) -> bool:
    return bool(saved["reduction"] == 1 and saved["total_weight"] == 0)


def _is_steep(node: Any) -> bool:
    name = short_name(node)
    if name == "Pow" and node.name() == "PowBackward0":
        return bool(node._saved_exponent < 1)
    return name in _STEEP and (name != "Div" or len(inputs_of(node)) > 1)


def _is_finite(tensor: Tensor) -> bool:
    """A subclass may answer by a collective, so only plain tensors are asked."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not (plain and not tensor.is_nested and tensor.is_floating_point() and tensor.element_size() > 1):
        return True
    if not tensor.numel() or not tensor.untyped_storage().nbytes():  # FSDP frees a parameter's memory
        return True
    if not tensor.ndim:  # amax() gives rubbish for a tensor that stands for a Python number
        return math.isfinite(tensor.item())
    return bool(tensor.amax().isfinite() & tensor.amin().isfinite())
