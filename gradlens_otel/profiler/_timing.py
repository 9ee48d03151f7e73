"""Latency of the model, of its layers and of a loader."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from gradlens_otel.profiler._records import ProfileError, Timing
from gradlens_otel.profiler._running import Example, backward, following
from gradlens_otel.tensors import tensors_in
from gradlens_otel.tools._timer import synchronize


class Bench:
    """Times a replica, which it may change."""

    def __init__(self, model: nn.Module, example: Example, warmup: int, repeats: int) -> None:
        self._model, self._example, self._warmup, self._repeats = model, example, warmup, repeats
        self._devices = {tensor.device for tensor in (*model.parameters(), *tensors_in(example))}

    def training_step(self) -> Timing:
        """Forward and backward, in the model's own mode."""

        def step(example: Example) -> None:
            backward(self._model(*example.args, **example.kwargs))
            self._model.zero_grad()

        return self._timed(step)

    def inference(self) -> dict[str, Timing]:
        """By layer, over all its calls in a pass. The whole is timed apart, without the waits between layers."""
        passes: list[Counter[str]] = []
        starts: list[float] = []

        def forward(example: Example) -> None:
            passes.append(Counter())
            self._model(*example.args, **example.kwargs)

        def leave(name: str, *_: Any) -> None:
            passes[-1][name] += self._now() - starts.pop()  # type: ignore[assignment]

        for module in self._model.modules():
            module.training = False  # `eval()` may be overridden to merge weights, which are shared
        with torch.no_grad():
            whole = self._timed(forward)
            with following(self._model, lambda *_: starts.append(self._now()), leave):
                self._timed(forward)
        passes = passes[-self._repeats :]
        return {name: _summary([one[name] for one in passes]) for name in passes[0]} | {"": whole}

    def _timed(self, run: Callable[[Example], None]) -> Timing:
        seconds = []
        for _ in range(self._warmup + self._repeats):
            example = self._example.fresh()
            start = self._now()
            run(example)
            seconds.append(self._now() - start)
        return _summary(seconds[self._warmup :])

    def _now(self) -> float:
        for device in self._devices:
            synchronize(device)
        return time.perf_counter()


def seconds_per_batch(loader: Iterable[Any], repeats: int) -> float:
    """The mean, since workers deliver in bursts. The first batch, which starts them, is left out."""
    wanted = 1 + max(repeats, 8 * getattr(loader, "num_workers", 0))
    arrivals = [time.perf_counter() for _ in itertools.islice(loader, wanted)]
    if len(arrivals) < 2:
        raise ProfileError("The loader gave fewer than two batches, so it cannot be timed.")
    return (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)


def _summary(seconds: list[float]) -> Timing:
    low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
    return Timing(median, high - low)
