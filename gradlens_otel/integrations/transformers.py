"""For Hugging Face's Trainer: `Trainer(..., callbacks=[GradlensCallback()])`."""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradlens_otel.config import load_settings
from gradlens_otel.guard import logger
from gradlens_otel.integrations.loop import Loop, planned
from gradlens_otel.integrations.sums import added, one_value
from gradlens_otel.integrations.trainers import calling_trainer, metrics_in
from gradlens_otel.monitor import Monitor, watch
from gradlens_otel.torch_access.hooks.patches import Patches

if TYPE_CHECKING:
    TrainerCallback = object
else:
    from transformers import TrainerCallback

__all__ = ["GradlensCallback"]


class GradlensCallback(TrainerCallback):
    """Takes the settings of `watch`. `monitor` is there from the start of training."""

    def __init__(self, **settings: Any) -> None:
        load_settings(settings)
        _hear_of_errors()
        self.monitor: Monitor | None = None
        self._settings = settings
        self._loop: Loop | None = None
        self._loss: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"monitor": None, "_loop": None, "_loss": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _hear_of_errors()

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._close(RuntimeError("the last training never reached its end"))
        self.monitor = watch(model, **planned(state.max_steps) | self._settings)
        self._loop = loop = Loop(self.monitor)
        loop.declare_evaluation()

        if (trainer := calling_trainer()) is None:
            logger.warning("gradlens-otel: the loss is absent, since no Trainer is calling the callback.")
            return
        loop.follow(trainer)
        uncounted = False

        def training_step(
            original: Callable[..., Any], model: Any, inputs: Any, *more: Any, **named: Any
        ) -> Any:
            nonlocal uncounted
            # A policy's trainer is given prompts, and makes the batch from its own answers to them.
            if not (uncounted := isinstance(inputs, list)):
                loop.add_batch(inputs)
            loss = original(model, inputs, *more, **named)
            # Trainer's own log puts an average in the place of NaN.
            self._loss, uncounted = added(self._loss, one_value(loss)), False
            return loss

        def prepare_inputs(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal uncounted
            counts, uncounted = uncounted, False
            batch = original(*args, **kwargs)
            if counts:
                loop.add_batch(batch)
            return batch

        loop.patches.method(trainer, "training_step", training_step)
        loop.patches.method(trainer, "_prepare_inputs", prepare_inputs)
        loop.patches.method(trainer, "evaluate", loop.in_phase("eval"))
        loop.patches.method(trainer, "_save_checkpoint", loop.in_phase("checkpoint"))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loss, self._loss = self._loss, None
        if self._loop is not None:
            self._loop.log(state.global_step, loss)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._loop is not None and logs:
            self._loop.add_metrics(metrics_in(logs))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        loop, self._loop, self._loss = self._loop, None, None
        if loop is not None:
            loop.close(error)


@functools.cache
def _hear_of_errors() -> None:
    """No callback is told when a training raises, and `train` is running by the time that one is called."""

    def train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(trainer, *args, **kwargs)
        except BaseException as error:
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, GradlensCallback):
                    callback._close(error)
            raise

    Patches().function(importlib.import_module("transformers").Trainer, "train", train)
