"""What a loss's autograd graph says about the kind of training. No value is read."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

Form = Literal["labels", "policy", "values", "density", "other"]

_MOST_NODES = 20_000
_MOST_IN_HEAD = 200
# The loss is what comes after these.
_BODY = re.compile(r"Addmm|Mm|Bmm|Linear|Convolution|Embedding|Native|Cudnn|Mkldnn|Compiled|Checkpoint")
_CRITERIA = {"NllLoss", "NllLoss2D", "CtcLoss", "LinearCrossEntropy"}
_DISTANCES = {"MseLoss", "SmoothL1Loss", "HuberLoss", "Pow"}


def form_of(losses: Iterable[object]) -> Form:
    """A classifier's loss, a policy gradient, an error of the chosen actions' values, or one with a density in it."""
    names = {_name(node) for node in _nodes(losses, _MOST_IN_HEAD, head=True)}
    log_chance = bool(names & {"Logsumexp", "LogSoftmax", "Softmax"}) and "Gather" in names
    if "Exp" in names and "Clamp" in names and names & {"Minimum", "Maximum"}:
        return "policy"
    if names & _CRITERIA:
        return "density" if "Exp" in names and "Pow" in names and "Split" in names else "labels"
    if log_chance and "Logsumexp" in names and "Mul" in names:  # torch's Categorical, with a weight
        return "policy"
    if "Gather" in names and names & _DISTANCES and not log_chance:
        return "values"
    return "density" if names & {"Exp", "Log"} else "other"


def reaches(losses: Iterable[object], parameters: Collection[int]) -> bool:
    """Whether they depend on one of these, by id."""
    return any(id(getattr(node, "variable", None)) in parameters for node in _nodes(losses, _MOST_NODES))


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
