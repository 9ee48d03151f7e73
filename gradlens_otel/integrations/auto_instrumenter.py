"""Follows a loop that never calls the monitor, by wrapping backward, the scaler and the data loader."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradlens_otel.guard import Health
from gradlens_otel.integrations import discovery, trainers
from gradlens_otel.integrations.backward import BackwardLosses
from gradlens_otel.integrations.losses import parameters_of
from gradlens_otel.integrations.trials import SHORT, Trial, Trials
from gradlens_otel.loop.engines import ENGINES
from gradlens_otel.loop.engines.base import Call, Engine, Tap
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.internals import (
    current_backward,
    dispatch_modes,
    is_transformed,
)
from gradlens_otel.torch_access.hooks.patches import Patches

if TYPE_CHECKING:
    from gradlens_otel.integrations.auto_run import AutoRun
    from gradlens_otel.integrations.loop import Loop


class AutoInstrumenter(Subscriber):
    """Starts a monitor at the first backward that has an optimizer, unless `start` was called before.

    If it found the model itself, it starts another run whenever the process turns to another model.
    """

    def __init__(self, settings: Mapping[str, Any], on_start: "Callable[[Loop], None] | None" = None) -> None:
        self.run: AutoRun | None = None
        self.patches = Patches()
        self._settings = settings
        self._on_start = on_start
        self.guard = Health().guard("following the loop")
        self._trials: Trials | None = None
        self._ignored: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._closed = self._starting = False
        self._searches = 0
        self._hiding = False  # inside an engine's call that shows the loss by itself
        self._tapped: set[tuple[Any, str]] = set()
        self._threads: set[int] = set()  # that train the model; what others do is no part of a step
        self._losses = BackwardLosses(self.patches, self.is_followed)
        self.patches.function(torch.autograd, "backward", self._backward)
        self.patches.function(torch.amp.GradScaler, "step", self._scaler_step)
        self.patches.function(torch.amp.GradScaler, "update", self._update)
        self.patches.function(_BaseDataLoaderIter, "__next__", self._next_batch)
        self._prefetching = False
        # A library may be imported after us. It has been by the time that an optimizer or a scaler is made.
        for kind in (Optimizer, torch.amp.GradScaler):
            self.patches.function(kind, "__init__", self._made)
        self.guard(self._tap_libraries)

    def start(
        self, model: nn.Module | dict[str, nn.Module], optimizers: list[Optimizer], **settings: Any
    ) -> "Loop":
        from gradlens_otel.integrations.auto_run import AutoRun
        from gradlens_otel.integrations.loop import Loop
        from gradlens_otel.monitor import watch

        self._starting = True
        try:
            loop = Loop(watch(model, **{**self._settings, **settings}))
        finally:
            self._starting = False
        self.run = AutoRun(loop, model if isinstance(model, dict) else {"": model}, optimizers)
        self._threads.add(threading.get_ident())
        if loop.tracker is not None:
            loop.tracker.subscribe(self)
        loop.follow(trainers.calling_trainer())
        loop.count_inputs()
        if self._trials is not None:
            self.run.hold_weakly()
        if self._on_start is not None:
            self._on_start(loop)
        return loop

    def close(self, error: BaseException | None = None) -> None:
        self._closed = True
        self.patches.undo()
        run, self.run = self.run, None
        if run is not None:
            run.close(error)

    def is_followed(self) -> bool:
        return not self._closed and (not self._threads or threading.get_ident() in self._threads)

    def find_engine(self, output: object = None, model: Any = None) -> Engine | None:
        self._searches += 1
        if self.run is None and (
            model is not None or self._searches.bit_count() == 1
        ):  # a search scans the heap
            self._tap_libraries()
            self._search(output if isinstance(output, Tensor) else None, model)
        return None if self.run is None else self.run.engine

    def add_loss(self, loss: Tensor | None, value: Tensor | None) -> None:
        if (run := self.run) is not None and run.steps_by_engine:
            run.add_engine_loss(value)
        elif run is not None:
            run.backward([] if loss is None else [loss], [] if value is None else [value], False)()

    def hiding_backward(self, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        outer = self._hiding
        try:
            self._hiding = True
            return function(*args, **kwargs)
        finally:
            self._hiding = outer

    def _made(self, original: Call, /, *args: Any, **kwargs: Any) -> None:
        self.guard(self._tap_libraries)
        original(*args, **kwargs)

    def _tap_libraries(self) -> None:
        loaders, scalers = sys.modules.get("accelerate.data_loader"), torch.amp.GradScaler.__subclasses__()
        taps: list[Tap] = [
            *(tap for kind in ENGINES for tap in kind.taps(self)),
            (getattr(loaders, "DataLoaderShard", None), "__iter__", self._prefetched),
            (getattr(loaders, "DataLoaderDispatcher", None), "__iter__", self._prefetched),
            *((kind, "scale", self._losses.scale) for kind in scalers),
            *((kind, "update", self._update) for kind in scalers),
        ]
        for owner, name, wrapper in taps:
            if owner is not None and name in vars(owner) and (owner, name) not in self._tapped:
                self._tapped.add((owner, name))
                self.patches.function(owner, name, wrapper)

    def _backward(
        self, original: Call, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        after = None
        if self.is_followed() and current_backward() == -1:  # checkpointing calls backward inside backward
            after = self.guard(self._before_backward, tensors, grad_tensors is None)
        result = original(tensors, grad_tensors, *args, **kwargs)
        if after is not None:
            self.guard(after)
        return result

    def _before_backward(self, tensors: Any, plain: bool) -> Callable[[], None] | None:
        if dispatch_modes() and is_transformed():
            return None
        given = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
        given = [one for one in given if isinstance(one, Tensor)]
        losses = self._losses.of(given, plain)
        if self._hiding or not given or (engine := self.find_engine(given[0])) is None or self.run is None:
            return None
        if not self.run.steps_by_engine:
            return self.run.backward(given, losses, self._losses.scaled)
        if plain and not engine.shows_losses:
            scale = engine.loss_scale()
            for loss in filter(Tensor.numel, given):
                self.run.add_engine_loss(loss if scale is None else loss.detach().float() / scale[0])
        return None

    def _search(self, loss: Tensor | None, model: Any) -> None:
        """`model` is that of an engine, whose optimizers are its own affair."""
        for kind in ENGINES:
            model = kind.find_model(loss) if model is None else model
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
            self.after_update(optimizer, None)
        return result

    def _update(self, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if (run := self.run) is not None and run.scaled and self.is_followed():
            self.guard(run.scaler_updated)
            run.log()
        return result

    def after_engine_step(self) -> None:
        if (run := self.run) is not None:
            run.engine_stepped()
            run.log()

    def after_update(self, optimizer: Optimizer, trained: object) -> None:
        if (run := self.run) is None:
            return
        if run.steps_by_engine:
            if trained is None and run.engine is not None and not run.engine.stepping:
                run.note_foreign()
        elif threading.get_ident() not in self._threads:
            if optimizer in run.losses.slots:
                self._threads.add(threading.get_ident())
        elif run.passes:
            self.guard(self._stepped, run, optimizer)
            (self.run or run).log()

    def _stepped(self, run: "AutoRun", optimizer: Optimizer) -> None:
        trials = self._trials
        if trials is None or not (optimizer in self._ignored or run.is_left_for(optimizer)):
            run.on_step(optimizer)
            return
        run.note_foreign()
        if optimizer not in self._ignored and trials.affordable:
            with trials.charged():
                self._change_run(run, optimizer, trials)

    def _change_run(self, run: "AutoRun", optimizer: Optimizer, trials: Trials) -> None:
        """This step's gradient has passed by now, so the new run's first step has only its loss."""
        if not any(isinstance(one, nn.Parameter) for one in parameters_of(optimizer)):
            self._ignored.add(optimizer)  # it trains an input
            return
        trained, earlier = run.trained(), trials.ended.get(optimizer)
        trials.met.update(run.losses.slots)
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

    def _prefetched(self, original: Call, loader: Any) -> Iterator[Any]:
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
                self.guard(run.loop.add_batch, batch)
            yield batch

    def _next_batch(self, original: Call, batches: Any) -> Any:
        batch = original(batches)
        counts = threading.get_ident() in self._threads and not self._prefetching
        if counts and (run := self.run) is not None and _is_training(run):
            self.guard(run.loop.add_batch, batch)
        return batch


def _is_training(run: "AutoRun") -> bool:
    return run.loop.tracker is not None and run.loop.tracker.loaders.is_for_training()
