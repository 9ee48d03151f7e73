"""Follows a loop that never calls the monitor, by wrapping backward, the scaler and the data loader."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradlens_otel.collectors.hooks.global_hooks import OPTIMIZER_STEP
from gradlens_otel.collectors.hooks.internals import (
    current_backward,
    dispatch_modes,
    is_transformed,
    untraced,
)
from gradlens_otel.collectors.hooks.patches import Patches
from gradlens_otel.collectors.model.scaler import instances
from gradlens_otel.guard import Health
from gradlens_otel.integrations import discovery

if TYPE_CHECKING:
    from gradlens_otel.integrations.loop import Loop

Call = Callable[..., Any]


class Automatic:
    """Starts a monitor at the first backward that has an optimizer, unless `start` was called before.

    A step ends when every optimizer has stepped, or under a scaler at `update()`, which a skipped step has too.
    """

    def __init__(self, settings: Mapping[str, Any], on_start: "Callable[[Loop], None] | None" = None) -> None:
        self.loop: Loop | None = None
        self._settings = settings
        self._on_start = on_start
        self._guard = Health().guard("following the loop")
        self._patches = Patches()
        self._roots: list[nn.Module] = []
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: set[int] = set()
        self._scaler: Any = None  # the one that scaled since the last backward
        self._scaled = self._pending = self._closed = False
        self._backwards = 0
        self._threads: set[int] = set()  # that train the model; what others do is no part of a step
        self._patches.function(torch.autograd, "backward", self._backward)
        self._patches.function(torch.amp.GradScaler, "scale", self._scale)
        self._patches.function(torch.amp.GradScaler, "update", self._update)
        self._patches.function(_BaseDataLoaderIter, "__next__", self._next_batch)

    def start(self, model: nn.Module | dict[str, nn.Module], optimizers: list[Optimizer]) -> "Loop":
        from gradlens_otel.integrations.loop import Loop
        from gradlens_otel.monitor import watch

        self.loop = loop = Loop(watch(model, **self._settings))
        self._roots = list(model.values()) if isinstance(model, dict) else [model]
        self._optimizers.update(optimizers)
        self._threads.add(threading.get_ident())
        # Hooks run in order, so the monitor's own has seen the step by the time that this one logs it.
        OPTIMIZER_STEP.add(self._after_optimizer)
        if self._on_start is not None:
            self._on_start(loop)
        return loop

    def close(self, error: BaseException | None = None) -> None:
        self._closed = True
        self._patches.undo()
        loop, self.loop, self._roots = self.loop, None, []
        if loop is not None:
            OPTIMIZER_STEP.remove(self._after_optimizer)
            loop.close(error)

    def _backward(
        self, original: Call, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._closed and current_backward() == -1:  # checkpointing calls backward inside backward
            self._guard(self._note_loss, tensors, grad_tensors is None)
        return original(tensors, grad_tensors, *args, **kwargs)

    def _note_loss(self, tensors: Any, plain: bool) -> None:
        if self._threads and threading.get_ident() not in self._threads:
            return
        if dispatch_modes() and is_transformed():
            return
        losses = (
            [tensors] if isinstance(tensors, Tensor) else tensors if isinstance(tensors, list | tuple) else []
        )
        scaler, self._scaler = self._scaler, None
        self._backwards += 1
        if self.loop is None and losses and self._backwards.bit_count() == 1:  # a search scans the heap
            self._search(losses[0])
        if (loop := self.loop) is None:
            return
        loop.switch(None)
        self._pending = True
        self._scaled |= scaler is not None
        for loss in losses if plain else ():
            value = loss.detach() if scaler is None else loss.detach() / scaler._scale.to(loss.device)
            # L-BFGS evaluates one loss many times over.
            loop.add_loss(value, only=any(isinstance(one, LBFGS) for one in self._optimizers))

    def _search(self, loss: Tensor) -> None:
        if not (optimizers := discovery.optimizers()):
            return
        from gradlens_otel.monitor import Monitor

        if instances(Monitor):
            self.close()
        elif (model := discovery.trained_model(optimizers, loss)) is not None:
            self.start(model, optimizers)
            self._patches.function(Monitor, "__init__", self._give_way)

    def _give_way(self, original: Call, /, *args: Any, **kwargs: Any) -> None:
        self.close()
        original(*args, **kwargs)

    def _scale(self, original: Call, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and (not self._threads or threading.get_ident() in self._threads):
            self._scaler = scaler
        return original(scaler, *args, **kwargs)

    def _update(self, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._scaled and threading.get_ident() in self._threads:
            self._log()
        return result

    @untraced
    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if threading.get_ident() not in self._threads:
            if optimizer in self._optimizers:
                self._threads.add(threading.get_ident())
        elif self._pending and not self._scaled:
            again = id(optimizer) in self._stepped
            self._stepped.add(id(optimizer))
            if again:  # so the others are not waited for in future
                self._optimizers = weakref.WeakSet(
                    one for one in self._optimizers if id(one) in self._stepped
                )
            if optimizer not in self._optimizers:  # a new set, since another thread may be in this one
                self._optimizers = weakref.WeakSet([*self._optimizers, optimizer])
            if self._stepped.issuperset(map(id, self._optimizers)):
                self._log()

    def _log(self) -> None:
        self._pending = self._scaled = False
        self._stepped.clear()
        if (loop := self.loop) is not None:
            loop.log()

    def _next_batch(self, original: Call, batches: Any) -> Any:
        loop = self.loop
        if loop is None or threading.get_ident() not in self._threads:
            return original(batches)
        if torch.is_grad_enabled() and any(root.training for root in self._roots):
            loop.switch(None)
            with loop.monitor.phase("data"):
                batch = original(batches)
            self._guard(loop.add_batch, batch)
            return batch
        loop.switch("eval")
        try:
            return original(batches)
        except StopIteration:
            loop.switch(None)
            raise
