"""How a mixture of experts spreads its tokens. A router is found by what it does, whatever it is called."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradlens_otel.torch_access.hooks.functions import Handler
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes

_MOST_EXPERTS = 1024


class Load(NamedTuple):
    chosen: int  # by each token
    counts: Tensor  # for each expert


def may_route(k: int, experts: int) -> bool:
    return 0 < k < experts <= _MOST_EXPERTS


class RouterReader:
    """A router takes the highest of a linear map's outputs, and more weights are used afterwards.

    Without those, it is an accuracy.
    """

    def __init__(self) -> None:
        self.loads: dict[str, Load] = {}
        self._scores: tuple[int, int] | None = None  # rows and columns of the last linear map
        self._unconfirmed: list[tuple[str, int, int, Tensor]] = []
        self.handlers: dict[Any, Handler] = {
            **dict.fromkeys((F.linear, torch.matmul, Tensor.matmul, torch.mm, Tensor.mm), self._linear),
            **dict.fromkeys((torch.topk, Tensor.topk), self._top),
            **dict.fromkeys((torch.argmax, Tensor.argmax, torch.max, Tensor.max), self._highest),
        }

    def reset(self) -> None:
        self.loads, self._scores, self._unconfirmed = {}, None, []

    def on_module(self, module: nn.Module | None) -> None:
        if self._unconfirmed and (module is None or module._parameters):
            found, self._unconfirmed = self._unconfirmed, []
            for one in found if module is not None else ():
                self.count(*one)

    def _linear(self, layer: str, result: Tensor, *_: object, **__: object) -> None:
        plain = type(result) is Tensor and not result.is_nested and result.ndim > 1 and result.requires_grad
        self._scores = (result.shape[:-1].numel(), result.shape[-1]) if plain else None

    def _top(
        self,
        layer: str,
        result: Any,
        input: Tensor,
        k: int,
        dim: int = -1,
        largest: bool = True,
        *_: object,
        **__: object,
    ) -> None:
        if largest:
            self._note(layer, input, k, dim, result[1])

    def _highest(
        self, layer: str, result: Any, input: Tensor, dim: object = None, *_: object, **__: object
    ) -> None:
        if isinstance(dim, int):
            self._note(layer, input, 1, dim, result if isinstance(result, Tensor) else result[1])

    def _note(self, layer: str, scores: Tensor, k: int, dim: int, chosen: Tensor) -> None:
        if type(scores) is not Tensor or scores.is_nested or scores.ndim < 2:
            return
        experts, by_last = scores.shape[-1], dim in (-1, scores.ndim - 1)
        of_the_map = (scores.shape[:-1].numel(), experts) == self._scores
        if by_last and of_the_map and may_route(k, experts):
            self._unconfirmed.append((layer, k, experts, chosen))
            self._scores = None  # a second choice from the same scores is no second router

    @no_grad_no_modes
    def count(self, layer: str, k: int, experts: int, chosen: Tensor) -> None:
        """Not with bincount, which waits for the device. The model may have changed `chosen` since."""
        places = chosen.flatten().clamp(0, experts - 1)
        known = self.loads.get(layer)
        counts = known.counts if known and len(known.counts) == experts else places.new_zeros(experts)
        self.loads[layer] = Load(k, counts.index_add_(0, places, torch.ones_like(places)))
