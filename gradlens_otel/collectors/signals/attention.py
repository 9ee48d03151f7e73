"""The largest attention logit and the attention's entropy, from a sample of each layer's queries."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradlens_otel.torch_access.hooks.functions import Handler
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes

_ROWS, _SEQUENCES = 32, 2
_MOST_LOGITS = 1 << 19  # of one call, as far as fewer rows can help
_MOST_WAITING = 1 << 22  # logits that wait to be reduced together, since each launch costs
HIDDEN = -9000.0  # masks add -1e4, or the dtype's minimum, as often as minus infinity
_LONGEST_CHAIN = 16  # of operations between a product and its softmax
_MOST_CALLS = 4  # of a layer in a step
_LAYERS = ("Mm", "Addmm", "Convolution", "Embedding", "Native")  # nodes at which such a chain ends


_Alike = tuple[torch.Size, torch.device, float, tuple[int, int] | None]  # with the scale, and the causal rows


class AttentionReader:
    """Gives two figures for each call. It draws no random number, and leaves no trace in autograd."""

    def __init__(self) -> None:
        self.figures: list[tuple[list[str], Tensor]] = []  # layers, and each one's largest logit and entropy
        self._calls: defaultdict[str, int] = defaultdict(int)
        self._waiting: defaultdict[_Alike, list[tuple[str, Tensor]]] = defaultdict(list)
        self._size = 0
        self._unshifted: tuple[str, torch.Size, Tensor] | None = None  # logits whose rows' highest was taken
        self.handlers: dict[Any, Handler] = {
            F.scaled_dot_product_attention: self._fused,
            F.multi_head_attention_forward: self._packed,
            **dict.fromkeys((F.softmax, torch.softmax, Tensor.softmax), self._eager),
            **dict.fromkeys((torch.max, torch.amax, Tensor.max, Tensor.amax), self._highest),
        }

    def reset(self) -> None:
        self.figures, self._size, self._unshifted = [], 0, None
        self._calls.clear()
        self._waiting.clear()

    @no_grad_no_modes
    def reduce(self) -> None:
        for (shape, device, scale, causal), calls in self._waiting.items():
            logits = torch.stack([logits for _, logits in calls]) * scale
            hidden = logits <= HIDDEN
            if causal:
                rows = torch.arange(causal[0], causal[0] + causal[1] * shape[-2], causal[1], device=device)
                hidden = hidden | (torch.arange(shape[-1], device=device) > rows[:, None])
            logits.masked_fill_(hidden, -math.inf)
            visible = shape[-1] - hidden.sum(-1)
            entropy = torch.special.entr(logits.softmax(-1)).sum(-1) / visible.log()
            entropy = entropy.where(visible > 1, math.nan)
            pairs = torch.stack([logits.flatten(1).amax(1), entropy.flatten(1).nanmean(1)], 1)
            self.figures.append(([layer for layer, _ in calls], pairs))
        self._waiting.clear()
        self._size = 0

    def _fused(
        self,
        layer: str,
        _: object,
        query: Tensor,
        key: Tensor,
        value: object,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **__: object,
    ) -> None:
        if self.wants(layer, query, key, *([] if attn_mask is None else [attn_mask])):
            self.multiply(layer, query, key, [attn_mask], is_causal, scale)

    def _packed(
        self,
        layer: str,
        _: object,
        query: Tensor,
        key: Tensor,
        value: object,
        width: int,
        heads: int,
        weight: Tensor | None,
        bias: Tensor | None,
        bias_k: Tensor | None,
        bias_v: object,
        add_zero_attn: bool,
        *__: object,
        **named: Any,
    ) -> None:
        """nn.MultiheadAttention is one call, inside which nothing shows. Its batch comes second."""
        weights = weight.chunk(3) if weight is not None else (named["q_proj_weight"], named["k_proj_weight"])
        extra_keys = bias_k is not None or add_zero_attn or named.get("static_k") is not None
        if not extra_keys and self.wants(layer, query, key, *weights):
            mask, padding = named.get("attn_mask"), named.get("key_padding_mask")
            self._project(layer, (query, key), weights, bias, heads, mask, padding)

    def _eager(
        self, layer: str, _: object, input: Tensor, dim: int | None = None, *__: object, **___: object
    ) -> None:
        before, self._unshifted = self._unshifted, None
        if _are_logits(input, dim) and self.wants(layer, input):
            shifted = before is not None and before[:2] == (layer, input.shape)
            self.add(layer, before[2] if before and shifted else _sampled(input), 1.0, None)

    def _highest(
        self, layer: str, _: object, input: Tensor, dim: object = None, *__: object, **___: object
    ) -> None:
        """Some models subtract each row's highest logit themselves, so the softmax sees a highest of 0."""
        if isinstance(dim, int) and _are_logits(input, dim) and self.wants(layer, input, counts=False):
            self._unshifted = (layer, input.shape, _sampled(input))

    def wants(self, layer: str, *tensors: Tensor, counts: bool = True) -> bool:
        self._calls[layer] += counts
        plain = all(type(one) in (Tensor, torch.nn.Parameter) and not one.is_nested for one in tensors)
        filled = plain and all(one.numel() and not one.is_meta for one in tensors)
        return filled and self._calls[layer] <= _MOST_CALLS

    @no_grad_no_modes
    def _project(
        self,
        layer: str,
        inputs: tuple[Tensor, Tensor],
        weights: Any,
        bias: Tensor | None,
        heads: int,
        mask: Tensor | None,
        padding: Tensor | None,
    ) -> None:
        biases = (None, None) if bias is None else bias.chunk(3)
        sequences = ((one if one.ndim == 3 else one[:, None])[:, :_SEQUENCES] for one in inputs)
        projected = map(F.linear, sequences, weights, biases)
        query, key = (one.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for one in projected)
        masks = [mask if mask is None or mask.ndim == 2 else mask.unflatten(0, (-1, heads))]
        masks.append(None if padding is None else padding.reshape(-1, 1, 1, padding.shape[-1]))
        visible = [~one if one is not None and one.dtype is torch.bool else one for one in masks]
        self.multiply(layer, query, key, visible, False, None)

    @no_grad_no_modes
    def multiply(
        self,
        layer: str,
        query: Tensor,
        key: Tensor,
        masks: list[Tensor | None],
        causal: bool,
        scale: float | None,
    ) -> None:
        """In a mask of booleans, true means visible."""
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        logits, first, rows = products(query, key)
        for mask in (one for one in masks if one is not None):
            mask = mask[first] if mask.ndim == query.ndim else mask
            mask = mask[..., rows, :] if mask.ndim > 1 and mask.shape[-2] > 1 else mask
            boolean = mask.dtype is torch.bool
            logits = logits.where(mask, -math.inf) if boolean else logits.add(mask, alpha=1 / scale)
        self.add(layer, logits, scale, (rows.start, rows.step) if causal else None)

    def add(self, layer: str, logits: Tensor, scale: float, causal: tuple[int, int] | None) -> None:
        self._waiting[logits.shape, logits.device, scale, causal].append((layer, logits))
        self._size += logits.numel()
        if self._size > _MOST_WAITING:
            self.reduce()


def products(query: Tensor, key: Tensor) -> tuple[Tensor, slice, slice]:
    """Of a sample of the queries with all their keys. Also gives the sample's sequences and rows."""
    first = slice(_SEQUENCES if query.ndim > 3 else 16 * _SEQUENCES if query.ndim == 3 else None)
    query, key = query[first], key[first]
    rows = _rows(query, key.shape[-2])
    with torch.autocast(query.device.type, enabled=False):
        if query.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:  # several heads share each key
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        return query[..., rows, :].float() @ key.float().mT, first, rows


@no_grad_no_modes
def _sampled(logits: Tensor) -> Tensor:
    logits = logits[:_SEQUENCES] if logits.ndim > 3 else logits[: 16 * _SEQUENCES]
    return logits[..., _rows(logits, logits.shape[-1]), :].to(torch.float32, copy=True)


def _are_logits(scores: Tensor, dim: int | None) -> bool:
    return scores.ndim >= 3 and dim in (-1, scores.ndim - 1) and _is_of_two_activations(scores)


def _rows(queries: Tensor, keys: int) -> slice:
    """Evenly spread, and with the last, which sees most."""
    count, each = queries.shape[-2], math.prod(queries.shape[:-2]) * keys
    gap = -(-count // max(1, min(_ROWS, _MOST_LOGITS // each)))
    return slice((count - 1) % gap, count, gap)


def _is_of_two_activations(scores: Tensor) -> bool:
    """A linear layer's product is `mm`, and attention's `bmm`."""
    nodes: list[Any] = [scores.grad_fn] if scores.grad_fn else []
    for place, node in enumerate(nodes):
        name = type(node).__name__
        if name.startswith(("Bmm", "Baddbmm")):
            return True
        if place < _LONGEST_CHAIN and not name.startswith(_LAYERS):
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return False
