"""What every integration does on the user's behalf: add up micro-batches, open phases, and log each step."""

import math
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradlens_otel.collectors.hooks.patches import Patches
from gradlens_otel.monitor import Monitor


class Loop:
    """Values stay tensors, so that no device is waited for."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.patches = Patches()
        self._sums: dict[str, Any] = {}
        self._phase = ExitStack()
        self._phase_name: str | None = None
        self._stop_timing: Callable[[], object] | None = None
        self._declared = False  # inside a call that `in_phase` wraps

    def add_loss(self, loss: object, only: bool = False) -> None:
        if only:
            self._sums.pop("loss", None)
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._add(
                "loss",
                loss.detach().reshape(()).to(torch.promote_types(loss.dtype, torch.float32), copy=True),
            )

    def add_batch(self, batch: object) -> None:
        self._add("samples", _samples(batch))
        if isinstance(batch, Mapping) and isinstance(tokens := batch.get("input_ids"), Tensor):
            mask = batch.get("attention_mask")
            padded = isinstance(mask, Tensor) and mask.shape == tokens.shape
            self._add(
                "tokens", torch.count_nonzero(mask) if isinstance(mask, Tensor) and padded else tokens.numel()
            )

    def log(self, step: int | None = None) -> None:
        sums, self._sums = self._sums, {}
        self.monitor.log(sums.pop("loss", None), step=step, **sums)

    def switch(self, phase: str | None) -> None:
        """End the phase that is open, and begin another or none."""
        if phase != self._phase_name:
            self._phase.close()
            self._phase_name = phase
            if phase is not None:
                self._phase.enter_context(self.monitor.phase(phase))

    def in_phase(self, name: str, path: Callable[..., object] | None = None) -> Callable[..., Any]:
        """A wrapper for `patches`. For a checkpoint, `path` gives its place from the result and the arguments."""

        def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            outer, self._declared = self._declared, True
            try:
                with self.monitor.phase(name):
                    result = original(*args, **kwargs)
            finally:
                self._declared = outer
            if path is not None and (place := path(result, *args, **kwargs)) is not None:
                self.monitor.checkpoint(str(place))
            return result

        return wrapper

    def time_batches(self) -> None:
        """Count this thread's waits for a DataLoader as `data`, but not those inside `in_phase`.

        Between two steps a framework also logs, and copies the batch, and both wait for the device.
        """
        # The patch is on a class, and must not keep the model of a training that crashed and was never closed.
        thread, reference, patches = threading.get_ident(), weakref.ref(self), Patches()

        def next_batch(original: Callable[..., Any], batches: Any) -> Any:
            if (loop := reference()) is None or loop._declared or threading.get_ident() != thread:
                return original(batches)
            with loop.monitor.phase("data"):
                return original(batches)

        patches.function(_BaseDataLoaderIter, "__next__", next_batch)
        self._stop_timing = weakref.finalize(self, patches.undo)

    def close(self, error: BaseException | None = None) -> None:
        self.switch(None)
        self.patches.undo()
        if self._stop_timing is not None:
            self._stop_timing()
        self.monitor.__exit__(None, error, None)

    def _add(self, name: str, value: Any) -> None:
        if value is None:
            return
        if (total := self._sums.get(name)) is not None:
            if isinstance(total, Tensor) and isinstance(value, Tensor) and total.device != value.device:
                total, value = (
                    (total.to(value.device), value) if total.is_cpu else (total, value.to(total.device))
                )
            value = total + value
        self._sums[name] = value


def planned(steps: float) -> dict[str, int]:
    """The setting for a framework's count of steps, which may be infinite or -1."""
    return {"total_steps": int(steps)} if 0 < steps < math.inf else {}


def _samples(batch: object) -> int | None:
    """The first dimension, if all of the batch's tensors agree on it."""
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.ndim else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    sizes = {_samples(part) for part in parts} - {None}
    return sizes.pop() if len(sizes) == 1 else None
