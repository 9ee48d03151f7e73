"""Multiply-accumulates of torch's operations: matrix products, convolutions and attention.

A backward formula counts the gradients that are needed, and nothing that a fused kernel works out again.
So a count does not depend on which kernel a device chooses.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from gradlens_otel.tensors import tensors_in

Formula = Callable[[Sequence[Any], Any], int | None]  # of an operation's arguments and its result


def _product(first: int) -> Formula:
    """`first` is the place of the left factor. It serves vectors, matrices and batches of them."""

    def macs(args: Sequence[Any], _: Any) -> int:
        left, right = args[first : first + 2]
        return int(left.numel() * (right.shape[-1] if right.dim() > 1 else 1))

    return macs


def _grouped(args: Sequence[Any], _: Any) -> int:
    left, right = args[:2]
    return int(right.numel() * left.shape[-2] if left.dim() > right.dim() else left.numel() * right.shape[-1])


def _filtered(source: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> int:
    return (source if transposed else result).numel() * prod(weight.shape[1:])


def _convolution_backward(args: Sequence[Any], _: Any) -> int:
    return _filtered(args[1], args[2], args[0], args[7]) * int(sum(args[10][:2]))


def _scores(query: Tensor, key: Tensor) -> int:
    return prod(query.shape[:-1]) * key.shape[-2]


def _attention(args: Sequence[Any], _: Any) -> int:
    query, key, value = args[:3]
    return int(_scores(query, key) * (query.shape[-1] + value.shape[-1]))


def _attention_backward(args: Sequence[Any], _: Any) -> int:
    query, key, value = args[1:4]
    into_scores = query.requires_grad + key.requires_grad
    widths = query.shape[-1] * into_scores + value.shape[-1] * (value.requires_grad + (into_scores > 0))
    return int(_scores(query, key) * widths)


def _recurrent(source: Tensor, weights: Sequence[Tensor]) -> int:
    """Each weight matrix meets each position of each sequence once."""
    return prod(source.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _recurrent_backward(source: Tensor, cells: Sequence[Sequence[Tensor]], state: Tensor, first: int) -> int:
    """`cells` are the weights of each layer and direction, of which the `first` ones read the source."""
    rows, sequences = prod(source.shape[:-1]), state.shape[-2]
    macs = 0
    for place, (from_input, from_state, *others) in enumerate(cells):
        macs += _recurrent(source, [one for one in (from_input, from_state, *others) if one.requires_grad])
        macs += _recurrent(source, others)
        macs += rows * from_input.numel() * (source.requires_grad or place >= first)
        macs += (rows - sequences * (not state.requires_grad)) * from_state.numel()
    return macs


def _stacked_backward(stride: int, layers: int) -> Formula:
    def macs(args: Sequence[Any], _: Any) -> int:
        weights, size = args[1], args[stride]
        cells = [weights[start : start + size] for start in range(0, len(weights), size)]
        return _recurrent_backward(args[0], cells, args[4], len(cells) // args[layers])

    return macs


def _trilinear(args: Sequence[Any], _: Any) -> int | None:
    """As nn.Bilinear uses it: each weight meets each row, and one more product sums over the last input."""
    sizes = []
    for tensor, missing in zip(args[:3], args[3:6], strict=True):
        own = iter(tensor.shape)
        sizes.append([1 if axis in missing else next(own) for axis in range(tensor.dim() + len(missing))])
    return prod(map(max, *sizes))


_FUSED_ATTENTION = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
    "_scaled_dot_product_attention_math_for_mps",
)
_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), _product(1)),
    **dict.fromkeys(_FUSED_ATTENTION, _attention),
    **dict.fromkeys((f"{name}_backward" for name in _FUSED_ATTENTION), _attention_backward),
    **dict.fromkeys(
        ("convolution", "_convolution"), lambda args, out: _filtered(args[0], args[1], out, args[6])
    ),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), lambda args, _: _recurrent(args[0], args[1])),
    "convolution_backward": _convolution_backward,
    "mkldnn_rnn_layer": lambda args, _: _recurrent(args[0], args[1:3]),
    "mkldnn_rnn_layer_backward": lambda args, _: _recurrent_backward(args[0], [args[1:3]], args[5], 1),
    "_cudnn_rnn_backward": _stacked_backward(2, 13),
    "miopen_rnn_backward": _stacked_backward(2, 12),
    "_grouped_mm": _grouped,
    "_trilinear": _trilinear,
}

# Operations that are known to hold no product, beyond those that torch tags as such.
_WITHOUT_PRODUCTS = re.compile(
    r"""(batch|layer|group|rms)_norm|weight_norm|vector_norm|pool|softmax|dropout|upsample|pad|_loss|entropy
    |^(new_|foreach_|index|scatter|gather|masked_|embedding|unique|cum|assert|unsafe_|resize|is_|sym_|nested_)
    |^(clone|copy|to_copy|cat|stack|fill|zero|set|flip|roll|repeat|repeat_interleave|tri[lu]|sort|topk|take|put)$
    |^(select|slice|diagonal|unfold|as_strided)_(backward|scatter)$|_like$|^(im2col|col2im|nonzero|equal)$
    |^(sum|mean|prod|var|std|var_mean|std_mean|a?min|a?max|aminmax|arg(min|max)|all|any|norm|logsumexp|median)$
    |^(hard|soft|leaky_|prelu|rrelu|[cs]?elu|[gs]?[ie]?lu|mish|threshold|log_sigmoid|pixel_|channel_shuffle)
    |^(local_scalar_dense|bincount|histc|bucketize|searchsorted|where|diag_embed|floor_divide|lift_fresh_copy)$
    |^(thnn_fused_(lstm|gru)_cell|pack_|cudnn_rnn_flatten|grid_sampler|complex|polar|isin|kthvalue|trace|mode)""",
    re.VERBOSE,
)
_TAGS = {getattr(torch.Tag, name, None) for name in ("pointwise", "reduction", "view_copy", "inplace_view")}
_RANDOM = re.compile("bernoulli|normal|uniform|random|multinomial|exponential|poisson")


def count(operation: Any, args: Sequence[Any], result: Any) -> int | None:
    """The MACs of one call; None if there is no formula for it."""
    formula = _formula(operation)
    if formula is _nothing or not (tensors := tensors_in(args)):
        return 0
    if formula is None or any(one.layout != torch.strided or one.is_nested for one in tensors):
        return None
    return formula(args, result)


def is_known(operation: Any) -> bool:
    return _formula(operation) is not None


def _nothing(args: Sequence[Any], result: Any) -> int:
    return 0


@cache
def _formula(operation: Any) -> Formula | None:
    space = getattr(operation, "namespace", None)
    if space != "aten":
        return _nothing if space in ("prim", "profiler", "c10d", "_c10d_functional") else None
    name = operation.overloadpacket.__name__.removesuffix("_")
    if name in _FORMULAS:
        return _FORMULAS[name]
    overloads = getattr(torch.ops.aten, name, None)
    plain = getattr(overloads, "Tensor", None) or getattr(overloads, "default", operation)
    tagged = operation.is_view or _TAGS.intersection((*operation.tags, *plain.tags))
    return _nothing if tagged or _WITHOUT_PRODUCTS.search(name.lstrip("_")) or _RANDOM.match(name) else None
