"""A fixed sample of the gradient's coordinates, which shows how it turns from step to step."""

import math

import numpy as np
import torch
from torch import Tensor

from gradlens_otel.records import Floats
from gradlens_otel.torch_access import copier as copiers

_COORDINATES = 256


class CoordinateSample:
    """Evenly spread coordinates of the largest gradient, leaving out the model's ends, where embeddings are."""

    def __init__(self, gradients: list[Tensor], copier: copiers.HostCopier) -> None:
        self.outdated = False  # that gradient has become sparse, or of another shape or type
        self._copier = copier
        self._buffer: Tensor | None = None
        dense = [i for i, one in enumerate(gradients) if one.layout is torch.strided]
        # Neither a norm that stands for a gradient nor an empty shard has a direction.
        usable = [i for i in dense if (one := gradients[i]).is_floating_point() and one.ndim and one.numel()]
        ends = len(usable) // 4
        inner = usable[ends : len(usable) - ends]
        self._position = max(inner, key=lambda i: gradients[i].numel(), default=None)
        if self._position is None:
            return
        chosen = gradients[self._position]
        self._form = (chosen.shape, chosen.dtype, chosen.layout)
        stride = math.ceil(chosen.numel() / _COORDINATES) | 1  # odd, so that it does not follow one column
        with torch.inference_mode(False):
            self._places = torch.arange(0, chosen.numel(), stride, device=chosen.device)
            if copiers.on_host(chosen) and chosen.dtype is torch.float32:
                self._buffer = chosen.new_empty(len(self._places))
                self._array = self._buffer.numpy()

    def __call__(self, gradients: list[Tensor]) -> Floats | None:
        if self._position is None:
            return None
        chosen = gradients[self._position]
        # On CUDA, a place out of range is an assertion that ends the training.
        if (chosen.shape, chosen.dtype, chosen.layout) != self._form:
            self.outdated = True
            return None
        if self._buffer is None:
            return self._copier.fetch(chosen.take(self._places))
        torch.take(chosen, self._places, out=self._buffer)
        return self._array.astype(np.float64)
