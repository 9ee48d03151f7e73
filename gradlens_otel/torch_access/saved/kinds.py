"""Tells what an autograd node, or a node of a compiled backward graph, stands for in the forward pass."""

import re
from functools import cache
from typing import Any

from torch import fx

from gradlens_otel.torch_access.saved.program import ProgramPass, name_of

# A PRODUCT gives the gradient of one factor, from the other factor, which was saved.
PRODUCT, CONVOLUTION, CHOICE, SOFTMAX = "product", "convolution", "choice", "softmax"
FUSED, FLEX, FLASH = "fused", "flex", "flash"  # kernels of attention
TIMES, OVER, PASSING, LEAF, OTHER = "times", "over", "passing", "leaf", "other"

# Each kind's autograd nodes, and its operations in a compiled backward pass.
_NAMES = {
    PRODUCT: ("Mm|Addmm|Bmm|Baddbmm", "mm|bmm"),
    CONVOLUTION: ("Convolution", "convolution_backward"),
    CHOICE: ("Topk|Gather|Max", "scatter|scatter_add"),
    SOFTMAX: ("(Safe)?Softmax", "_softmax_backward_data"),
    FUSED: (r"ScaledDotProduct\w+", r"_scaled_dot_product_\w+_backward"),
    FLEX: ("FlexAttentionAutogradOp", "flex_attention_backward"),
    FLASH: (r"FlashAttn\w*Func", r"_flash_attn\w*_backward"),
    TIMES: ("Mul", "mul"),
    OVER: ("Div", "div"),
    PASSING: (
        "(Unsafe)?View|Reshape(Alias)?|T|Transpose|Permute|Clone|ToCopy|Alias|Split(WithSizes)?|Slice|Cat"
        "|RegisterPostBackwardFunction",
        "(_unsafe_)?view|t|transpose|permute|clone|_to_copy|convert_element_type|alias|detach|getitem|add|cat"
        "|slice(_scatter|_backward)?",
    ),
    LEAF: ("AccumulateGrad", "(?!)"),
}
_EAGER = re.compile("|".join(rf"(?P<{kind}>({one})(Backward\d*)?)" for kind, (one, _) in _NAMES.items()))
_COMPILED = re.compile("|".join(f"(?P<{kind}>{one})" for kind, (_, one) in _NAMES.items()))


def kind_of(node: object) -> str:
    return _kind(_EAGER, type(node).__name__)


@cache
def _kind(names: re.Pattern[str], name: str) -> str:
    found = names.fullmatch(name)
    return OTHER if found is None else str(found.lastgroup)


def kinds_of(run: ProgramPass) -> dict[fx.Node, str]:
    """Of the nodes that a gradient passes through."""
    notes, gradients = run.program.notes, run.program.gradients
    if "kinds" not in notes:
        notes["kinds"] = {node: _compiled_kind(node, gradients) for node in gradients}
    return notes["kinds"]  # type: ignore[no-any-return]


def _compiled_kind(node: fx.Node, gradients: dict[fx.Node, None]) -> str:
    kind = SOFTMAX if chances_of(node, gradients) else _kind(_COMPILED, name_of(node))
    return OTHER if kind == CHOICE and node.args[0] in gradients else kind  # a choice scatters into zeros


def products_of(run: ProgramPass) -> dict[fx.Node, tuple[fx.Node, bool]]:
    """For each product, the gradient that it takes, and whether it gives that of the left factor."""
    notes, gradients = run.program.notes, run.program.gradients
    if "products" not in notes:
        products = [node for node, kind in kinds_of(run).items() if kind == PRODUCT]
        notes["products"] = {node: _side(node, node.args[0] in gradients) for node in products}
    return notes["products"]  # type: ignore[no-any-return]


def _side(product: Any, on_left: bool) -> tuple[fx.Node, bool]:
    """Past transposes, and past the zeros with which Inductor pads a matrix for a GPU."""
    source = product.args[not on_left]
    while True:
        name, args = name_of(source), source.args
        if name == "cat" and len(args[0]) == 2 and name_of(args[0][1]) in ("full", "new_zeros"):
            source = args[0][0]
        elif name == "constant_pad_nd":
            source = args[0]
        elif name in ("t", "transpose") or (name == "permute" and list(args[1]) in ([1, 0], [0, 2, 1])):
            source, on_left = args[0], not on_left
        else:
            return source, on_left


def chances_of(node: Any, gradients: dict[fx.Node, None]) -> Any:
    """The softmax's result, if this ends its backward. Inductor writes that as `g p - p sum(g p)`."""
    name, args = name_of(node), node.args
    if name == "_softmax_backward_data":
        return args[1]
    if name == "fma":
        total, weighted = args[1:]
    elif name == "sub" and name_of(args[1]) == "mul":
        total, weighted = args[1].args[1], args[0]
    else:
        return None
    summed = name_of(total) == "sum" and total.args[0] is weighted and name_of(weighted) == "mul"
    return weighted.args[1] if summed and weighted.args[1] not in gradients else None
