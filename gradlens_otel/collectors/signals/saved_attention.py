"""A sample of attention's logits, worked out from the queries and keys that were saved for backward.

A kernel may add to its logits or cap them. So they are held against the log-sum-exp or the softmax that it saved
too, and become infinite if they do not give that. The device decides this, and nobody waits for it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradlens_otel.collectors.signals.attention import HIDDEN, AttentionReader, products
from gradlens_otel.torch_access.saved.insides import Unreadable
from gradlens_otel.torch_access.saved.kinds import FLASH, FLEX, FUSED, OVER, PRODUCT, SOFTMAX
from gradlens_otel.torch_access.saved.operations import Operation, reach

KERNELS = (FLEX, FLASH)  # which no hook sees into
ATTENTIONS = (FUSED, SOFTMAX, *KERNELS)
_LONGEST_CHAIN = 32  # of operations between a product and its softmax
_CLOSE = 0.02  # in the logarithm of a chance


class Scores(NamedTuple):
    """The product of two activations, before a softmax."""

    of_queries: Operation  # gives their gradient, and so has saved the keys
    of_keys: Operation
    scalings: tuple[Operation, ...]


def scores_of(softmax: Operation) -> Scores | None:
    """None for a softmax that is no attention."""
    reached = reach(softmax.earlier(), lambda one: one.kind != PRODUCT, _LONGEST_CHAIN)
    found = [(one, scalings) for one, scalings in reached if one.kind == PRODUCT][:2]
    sides = {one.of_left: one for one, _ in found if one.is_batched()}
    return Scores(sides[True], sides[False], found[0][1]) if len(sides) == 2 else None


def read_attention(reader: AttentionReader, layer: str, operation: Operation, scores: Scores | None) -> None:
    if operation.kind == FUSED:
        query, key = operation.value("query"), operation.value("key")
        masks = [operation.value("attn_mask"), operation.value("attn_bias")]
        reader.multiply(layer, query, key, masks, operation.value("is_causal"), operation.value("scale"))
    elif scores is not None:
        reader.add(layer, _written_out(operation, scores), 1.0, None)
    else:
        reader.add(layer, _flex(operation) if operation.kind == FLEX else _flash(operation), 1.0, None)


def _written_out(softmax: Operation, scores: Scores) -> Tensor:
    """The mask is not saved, and shows only as chances of zero."""
    shape, query, key = softmax.shape("chances"), scores.of_keys.factor(), scores.of_queries.factor()
    if shape[-2:] != (query.shape[1], key.shape[1]) or shape[:-2].numel() != len(query):
        raise Unreadable("not_saved")
    logits, first, rows = products(query.unflatten(0, shape[:-2]), key.unflatten(0, shape[:-2]))
    for one in scores.scalings:
        if one.shape("by").numel() == 1:
            logits = logits / one.value("by") if one.kind == OVER else logits * one.value("by")
    chances = softmax.value("chances", lambda whole: whole.expand(shape)[first][..., rows, :])
    underflow = 0.8 * math.log(torch.finfo(chances.dtype).tiny)
    chances = chances.float()
    seen = chances > 0
    future = _places(shape[-1], logits) > _places(shape[-2], logits)[rows, None]
    # A row that is masked altogether comes out even.
    seen &= ~((chances.amin(-1, True) == chances.amax(-1, True)) & (logits.std(-1, keepdim=True) > _CLOSE))
    highest = logits.where(seen, -math.inf).amax(-1, True)
    # A key far below the highest has no chance either way. Then another head may tell, or else the causal order.
    masked = ~seen & (logits > highest + underflow)
    masked = masked.any(1, True) if masked.ndim > 3 else masked
    masked = ~seen & (masked | (future & ~(seen & future).any()))
    logits = logits.masked_fill(masked, -math.inf)
    gaps = (logits.log_softmax(-1) - chances.log()).where(seen & (chances > 1e-3), 0)
    return _if_close(logits, gaps.abs().amax(), query.dtype)


def _flex(kernel: Operation) -> Tensor:
    query = kernel.value("query")
    logits, first, rows = products(query, kernel.value("key"))
    batch, head, row, column = (
        _places(size, logits) for size in (*logits.shape[:2], query.shape[2], logits.shape[3])
    )
    places = (batch[:, None, None, None], head[:, None, None], row[rows, None], column)
    logits = _call(
        kernel, "fw_graph", logits * kernel.value("scale"), *places, *kernel.value("score_mod_other_buffers")
    )
    visible = _call(kernel, "mask_graph", *places, *kernel.value("mask_mod_other_buffers"))
    logits = logits.float().where(visible, -math.inf)
    sums = kernel.value("logsumexp")[first][..., rows]
    gap = torch.minimum(
        _gap(logits, sums), _gap(logits, sums * math.log(2))
    )  # most of its kernels use base 2
    return _if_close(logits, gap, query.dtype)


def _call(kernel: Operation, name: str, *arguments: Any) -> Any:
    """The graph that torch has made of a `score_mod` or `mask_mod`. It is pointwise, so it takes all places at once."""
    return kernel.value(name).forward(*arguments)


def _flash(kernel: Operation) -> Tensor:
    """Its heads come after its positions, and sequences may lie end to end."""
    query, key, sums = map(kernel.value, ("q", "k", "softmax_lse"))
    if packed := query.ndim == 3:
        query, key, sums = query[None], key[None], sums[None]
    if sums.shape[:2] != query.shape[::2] or sums.ndim != 3:
        raise Unreadable("not_saved")
    logits, first, rows = products(query.transpose(1, 2), key.transpose(1, 2))
    row, column = _places(query.shape[1], logits)[rows, None].contiguous(), _places(key.shape[1], logits)
    begin, end, last = 0, key.shape[1], query.shape[1]
    if packed:
        of_queries, of_keys = kernel.value("cu_seqlens_q"), kernel.value("cu_seqlens_k")
        after = torch.searchsorted(of_queries, row, right=True).clamp(1, len(of_queries) - 1)
        begin, end, last = of_keys[after - 1], of_keys[after], of_queries[after]
    ahead = column - (row + end - last)  # the last query faces the last key
    left, right = (kernel.value(f"window_size_{side}") for side in ("left", "right"))
    left, right = (math.inf if one is None or one < 0 else one for one in (left, right))
    visible = (column >= begin) & (column < end) & (-ahead <= left)
    visible = visible & (ahead <= (0 if kernel.value("causal") else right))
    logits = logits * (kernel.value("softmax_scale") or query.shape[-1] ** -0.5)
    if cap := kernel.value("softcap"):
        logits = cap * (logits / cap).tanh()
    logits = logits.where(visible, -math.inf)
    return _if_close(logits, _gap(logits, sums[first][..., rows]), query.dtype)


def _places(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, device=beside.device)


def _gap(logits: Tensor, sums: Tensor) -> Tensor:
    ours = logits.logsumexp(-1)
    return (ours - sums).where(ours > HIDDEN, 0).abs().amax()


def _if_close(logits: Tensor, gap: Tensor, dtype: torch.dtype) -> Tensor:
    rounding = 4 * max(torch.finfo(dtype).eps, 1e-3)  # float32 may be multiplied as TF32
    size = logits.amax(-1).nan_to_num(neginf=0).abs().amax()
    return logits.masked_fill(gap > _CLOSE + rounding * size, math.inf)
