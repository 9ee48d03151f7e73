"""The FLOPs that an autograd node stands for, from the shapes that the graph knows.

No saved tensor is touched: under checkpointing, that would run the forward pass again.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

from torch.autograd.function import BackwardCFunction

# For each argument of the operation, its shape; None if it needs no gradient, as the graph then forgets it.
Shapes = Sequence[Sequence[int] | None]
# Of a node, its arguments' shapes and its result's: MACs of forward and backward, or None if they are hidden.
Formula = Callable[[Any, Shapes, Sequence[int]], int | None]

_OTHER_PRODUCTS = re.compile(
    "[Mm]m(?![a-z])|[Mm]v(?![a-z])|Matmul|Dot|Conv|Attention|Rnn|Lstm(?!Cell)|Linear|Trilinear|Linalg(?!Vector)|Fft|dist"
)
# Functions written in Python may hold anything, but torch's own wrappers only pass gradients on.
_PASSING = ("RegisterPostBackwardFunction", "_DDPSink", "BackwardHookFunction")


@cache
def formula_of(kind: type) -> Formula | None:
    """None for a node that holds no product."""
    name = re.sub(r"Backward\d*$", "", kind.__name__)
    if issubclass(kind, BackwardCFunction):
        return None if name in _PASSING else _hidden
    if name.startswith("ScaledDotProduct"):
        return _attention
    return _FORMULAS.get(name, _hidden if _OTHER_PRODUCTS.search(name) else None)


def _hidden(node: Any, shapes: Shapes, result: Sequence[int]) -> None:
    return None


def _matrices(node: Any, shapes: Shapes, result: Sequence[int]) -> int | None:
    left, right = shapes[-2:]
    if left is not None:
        return prod(result) * left[-1] * (2 + (right is not None))
    return None if right is None else prod(result) * right[-min(2, len(right))] * 2


def _convolution(node: Any, shapes: Shapes, result: Sequence[int]) -> int | None:
    source, weight = shapes[:2]
    positions = source if node._saved_transposed else result
    if weight is None or positions is None:
        return None
    return prod(positions) * prod(weight[1:]) * (2 + (source is not None))


def _attention(node: Any, shapes: Shapes, result: Sequence[int]) -> int | None:
    query, key, value = shapes[:3]
    if query is None or key is None or value is None:
        return None
    return 3 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent(node: Any, shapes: Shapes, result: Sequence[int]) -> int | None:
    """The arguments are the input, the weights and two states. Each matrix meets each position once."""
    (source, *weights), state = shapes[:-2], shapes[-2]
    if type(node).__name__.startswith("Mkldnn"):
        weights = weights[:2]  # one layer in one direction; the rest stand for biases
    if None in weights:
        return None
    sizes = [prod(weight) for weight in weights if weight is not None and len(weight) == 2]
    rows, directions = prod(result[:-1]), 1 if len(weights) == 2 else 1 + node._saved_bidirectional
    first_states = prod(node._input_metadata[1].shape[:-1])
    spared = (source is None) * directions * rows * sizes[0] + (state is None) * first_states * sizes[1]
    return 3 * rows * sum(sizes) - spared


_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Addmv", "Dot"), _matrices),
    **dict.fromkeys(("MkldnnRnnLayer", "CudnnRnn", "MiopenRnn"), _recurrent),
    "Convolution": _convolution,
}
