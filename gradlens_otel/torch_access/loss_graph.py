"""What a loss's autograd graph says about the kind of training. No value is read."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

from gradlens_otel.records import LossForm

_MOST_NODES = 20_000
_MOST_IN_HEAD = 200
# The loss is what comes after these.
_BODY = re.compile(r"Addmm|Mm|Bmm|Linear|Convolution|Embedding|Native|Cudnn|Mkldnn|Compiled|Checkpoint")
_CRITERIA = {"NllLoss", "NllLoss2D", "CtcLoss", "LinearCrossEntropy"}
_SQUARES = {"MseLoss", "SmoothL1Loss", "HuberLoss", "Pow"}
_DISTANCES = {*_SQUARES, "Abs", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
_SUMS = {"Add", "Sum", "Mean", "Div", "Mul", "ToCopy", "Clone", "Sqrt"}
_CHOICES = {"Index", "Gather", "Max", "Amax", "Logsumexp"}  # by which a value of one action is picked


def form_of(losses: Iterable[object]) -> LossForm:
    nodes = list(_nodes(losses, _MOST_IN_HEAD, head=True))
    names = set(map(_name, nodes))
    log_chance = bool(names & {"Logsumexp", "LogSoftmax", "Softmax"}) and "Gather" in names
    if "Exp" in names and "Clamp" in names and names & {"Minimum", "Maximum"}:
        return "policy"
    if names & _CRITERIA:
        if "Exp" in names and "Pow" in names and "Split" in names:
            return "density"
        # A cross-entropy for each row may be multiplied by a mask, or by an advantage.
        by_row = all(getattr(one, "_saved_reduction", 1) == 0 for one in nodes if _name(one) in _CRITERIA)
        return "other" if by_row and "Mul" in names else "labels"
    if log_chance and "Logsumexp" in names and "Mul" in names:  # torch's Categorical, with a weight
        return "policy"
    if "Gather" in names and names & _SQUARES and not log_chance:
        return "values"
    if "Exp" in names or ("Log" in names and not names & {"Softmax", "Sigmoid"}):  # or it is a cross-entropy
        return "density"
    roots = [getattr(loss, "grad_fn", None) for loss in losses]
    plain = nodes and not names & _CHOICES and all(_is_distance(root) for root in roots if root is not None)
    return "distance" if plain else "other"


def reaches(losses: Iterable[object], parameters: Collection[int]) -> bool:
    """Whether they depend on one of these, by id."""
    return any(id(getattr(node, "variable", None)) in parameters for node in _nodes(losses, _MOST_NODES))


def leaves(loss: object) -> Iterator[Any]:
    return (node.variable for node in _nodes([loss], sys.maxsize) if hasattr(node, "variable"))


def reaches_a_parameter(losses: Iterable[object]) -> bool:
    """True also of a graph that is too large to search."""
    count = 0
    for count, node in enumerate(_nodes(losses, _MOST_IN_HEAD), 1):  # noqa: B007
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            return True
    return count >= _MOST_IN_HEAD


def is_surrogate(losses: Iterable[object]) -> bool:
    """Whether it is a product of outputs and their cached gradient, whose value means nothing."""
    names = " ".join(map(_name, _nodes(losses, 4)))
    return "Dot" in names or "Sum Mul" in names


def _is_distance(node: Any, depth: int = 12) -> bool:
    """Whether every term of a sum is a distance. A squared error that is weighted row by row is none."""
    name, earlier = _name(node), [one for one, _ in node.next_functions if one is not None]
    if name in _DISTANCES:
        return True
    by_row = name == "Mul" and any(one.shape for one in getattr(node, "_input_metadata", ()))
    return name in _SUMS and not by_row and depth > 0 and all(_is_distance(one, depth - 1) for one in earlier)


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0].removesuffix("WithSizes")


def _nodes(losses: Iterable[object], most: int, head: bool = False) -> Iterator[Any]:
    found = [node for loss in losses if (node := getattr(loss, "grad_fn", None)) is not None]
    seen = set(found)
    for node in found:
        yield node
        if len(found) < most and not (head and _BODY.match(_name(node))):
            for following, _ in node.next_functions:
                if following is not None and following not in seen:
                    seen.add(following)
                    found.append(following)
