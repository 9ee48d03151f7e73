"""Follows a loop that never calls the monitor, by wrapping backward, the scaler and the data loader."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradlens_otel.collectors.hooks.global_hooks import OPTIMIZER_STEP
from gradlens_otel.collectors.hooks.internals import (
    current_backward,
    dispatch_modes,
    is_transformed,
    untraced,
)
from gradlens_otel.collectors.hooks.patches import Patches
from gradlens_otel.guard import Health
from gradlens_otel.heap import instances
from gradlens_otel.integrations import discovery, trainers
from gradlens_otel.integrations.backward import BackwardLosses
from gradlens_otel.integrations.engines import Engines
from gradlens_otel.integrations.losses import parameters_of
from gradlens_otel.integrations.trials import SHORT, Trial, Trials

if TYPE_CHECKING:
    from gradlens_otel.integrations.followed import Followed
    from gradlens_otel.integrations.loop import Loop

Call = Callable[..., Any]


class Automatic:
    """Starts a monitor at the first backward that has an optimizer, unless `start` was called before.

    If it found the model itself, it starts another run whenever the process turns to another model.
    """

    def __init__(self, settings: Mapping[str, Any], on_start: "Callable[[Loop], None] | None" = None) -> None:
        self.run: Followed | None = None
        self.patches = Patches()
        self._settings = settings
        self._on_start = on_start
        self._guard = Health().guard("following the loop")
        self._trials: Trials | None = None
        self._ignored: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._closed = self._starting = False
        self._backwards = 0
        self._threads: set[int] = set()  # that train the model; what others do is no part of a step
        self._losses = BackwardLosses(self.patches, self.is_followed)
        self.patches.function(torch.autograd, "backward", self._backward)
        self.patches.function(torch.amp.GradScaler, "step", self._scaler_step)
        self.patches.function(torch.amp.GradScaler, "update", self._update)
        self.patches.function(_BaseDataLoaderIter, "__next__", self._next_batch)
        self._prefetching = False
        self._engines = Engines(self, self._guard, {"scale": self._losses.scale, "update": self._update})

    def start(
        self, model: nn.Module | dict[str, nn.Module], optimizers: list[Optimizer], **settings: Any
    ) -> "Loop":
        from gradlens_otel.integrations.followed import Followed
        from gradlens_otel.integrations.loop import Loop
        from gradlens_otel.monitor import watch

        self._starting = True
        try:
            loop = Loop(watch(model, **{**self._settings, **settings}))
        finally:
            self._starting = False
        self.run = Followed(loop, model if isinstance(model, dict) else {"": model}, optimizers)
        self._threads.add(threading.get_ident())
        # Hooks run in order, so the monitor's own has seen the step by the time that this one logs it.
        OPTIMIZER_STEP.remove(self._after_optimizer)
        OPTIMIZER_STEP.add(self._after_optimizer)
        loop.follow(trainers.calling_trainer())
        if self._trials is not None:
            self.run.hold_weakly()
        if self._on_start is not None:
            self._on_start(loop)
        return loop

    def close(self, error: BaseException | None = None) -> None:
        self._closed = True
        self.patches.undo()
        OPTIMIZER_STEP.remove(self._after_optimizer)
        run, self.run = self.run, None
        if run is not None:
            run.close(error)

    def is_followed(self) -> bool:
        return not self._closed and (not self._threads or threading.get_ident() in self._threads)

    def _backward(
        self, original: Call, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        after = None
        if self.is_followed() and current_backward() == -1:  # checkpointing calls backward inside backward
            after = self._guard(self._before_backward, tensors, grad_tensors is None)
        result = original(tensors, grad_tensors, *args, **kwargs)
        if after is not None:
            self._guard(after)
        return result

    def _before_backward(self, tensors: Any, plain: bool) -> Callable[[], None] | None:
        if dispatch_modes() and is_transformed():
            return None
        given = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        given = [one for one in given if isinstance(one, Tensor)]
        losses = self._losses.of(given, plain)
        if self._engines.takes(given, plain):
            return None
        self._backwards += 1
        if self.run is None and given and self._backwards.bit_count() == 1:  # a search scans the heap
            self.search(given[0])
        return None if self.run is None else self.run.backward(given, losses, self._losses.scaled)

    def search(self, loss: Tensor | None = None, model: Any = None) -> None:
        """`model` is that of an engine, whose optimizers are its own affair."""
        optimizers = discovery.optimizers() if model is None else []
        if model is None and not optimizers:
            return
        from gradlens_otel.monitor import Monitor

        if instances(Monitor):
            self.close()
        elif (found := discovery.trained_model(optimizers, loss) if model is None else model) is not None:
            self._trials = Trials()
            self.start(found, optimizers)
            self.patches.function(Monitor, "__init__", self._give_way)

    def _give_way(self, original: Call, /, *args: Any, **kwargs: Any) -> None:
        if not self._starting:
            self.close()
        original(*args, **kwargs)

    def _scaler_step(self, original: Call, scaler: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A step that is skipped calls no optimizer, and is that one's turn all the same."""
        result = original(scaler, optimizer, *args, **kwargs)
        if self.run is not None and self.run.scaled and isinstance(optimizer, Optimizer):
            self._after_optimizer(optimizer)
        return result

    def _update(self, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if (run := self.run) is not None and run.scaled and self.is_followed():
            self._guard(run.scaler_updated)
            run.log()
        return result

    @untraced
    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if (run := self.run) is None:
            return
        if threading.get_ident() not in self._threads:
            if optimizer in run.losses.roles:
                self._threads.add(threading.get_ident())
        elif run.passes:
            self._guard(self._stepped, run, optimizer)
            (self.run or run).log()

    def _stepped(self, run: "Followed", optimizer: Optimizer) -> None:
        trials = self._trials
        if trials is None or not (optimizer in self._ignored or run.is_left_for(optimizer)):
            run.turn(optimizer)
            return
        run.note_foreign()
        if optimizer not in self._ignored and trials.affordable:
            with trials.charged():
                self._change_run(run, optimizer, trials)

    def _change_run(self, run: "Followed", optimizer: Optimizer, trials: Trials) -> None:
        """This step's gradient has passed by now, so the new run's first step has only its loss."""
        if not any(isinstance(one, nn.Parameter) for one in parameters_of(optimizer)):
            self._ignored.add(optimizer)  # it trains an input
            return
        trained, earlier = run.trained(), trials.ended.get(optimizer)
        trials.met.update(run.losses.roles)
        chosen = [optimizer, *(one for one in discovery.optimizers() if one not in trials.met)]
        if earlier is not None:
            chosen += [one for one, trial in trials.ended.items() if trial == earlier]
            chosen += trained if run.first_step or run.loop.step < SHORT else []  # they take turns
        if discovery.trained_model([optimizer]) is None or (model := discovery.trained_model(chosen)) is None:
            self._ignored.add(optimizer)
            return
        self.run, losses, scaled = None, run.unclaimed(), run.scaled
        run.close(None)
        trials.ended.update(dict.fromkeys(trained, Trial(run.loop.name, run.loop.step)))
        name, steps = earlier or (trials.name_after(run.loop.name), 0)
        self.start(model, list(dict.fromkeys(chosen)), run=name)
        if (new := self.run) is not None:
            new.begin_with(optimizer, losses, scaled, steps)

    def prefetched(self, original: Call, loader: Any) -> Iterator[Any]:
        """Accelerate's loaders fetch a batch ahead, so theirs are counted as they are handed out."""
        batches = original(loader)
        while True:
            outer, self._prefetching = self._prefetching, self.is_followed() or self._prefetching
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:
                self._prefetching = outer
            if (run := self.run) is not None and self.is_followed() and _is_training(run):
                self._guard(run.loop.add_batch, batch)
            yield batch

    def _next_batch(self, original: Call, batches: Any) -> Any:
        if (run := self.run) is None or threading.get_ident() not in self._threads:
            return original(batches)
        loop = run.loop
        if _is_training(run):
            loop.switch(None)
            with loop.monitor.phase("data"):
                batch = original(batches)
            if not self._prefetching:
                self._guard(loop.add_batch, batch)
            return batch
        loop.switch("eval")
        try:
            return original(batches)
        except StopIteration:
            loop.switch(None)
            raise


def _is_training(run: "Followed") -> bool:
    return torch.is_grad_enabled() and any(root.training for root in run.roots)
