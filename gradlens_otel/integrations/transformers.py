"""For Hugging Face's Trainer: `Trainer(..., callbacks=[GradlensCallback()])`."""

import os
import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

from gradlens_otel.config import load_settings
from gradlens_otel.guard import logger
from gradlens_otel.integrations.loop import Loop, planned
from gradlens_otel.monitor import Monitor, watch

if TYPE_CHECKING:
    TrainerCallback = object
else:
    from transformers import TrainerCallback

__all__ = ["GradlensCallback"]


class GradlensCallback(TrainerCallback):
    """Takes the settings of `watch`. `monitor` is there from the start of training."""

    def __init__(self, **settings: Any) -> None:
        load_settings(settings)
        self.monitor: Monitor | None = None
        self._settings = settings
        self._loop: Loop | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"monitor": None, "_loop": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._close(RuntimeError("the last training never reached its end"))
        self.monitor = watch(model, **planned(state.max_steps) | self._settings)
        self._loop = loop = Loop(self.monitor)
        loop.time_batches()

        def training_step(
            original: Callable[..., Any], model: Any, inputs: Any, *more: Any, **named: Any
        ) -> Any:
            loop.add_batch(inputs)
            loss = original(model, inputs, *more, **named)
            loop.add_loss(loss)  # Trainer's own log puts an average in the place of NaN
            return loss

        if (trainer := _calling_trainer()) is None:
            logger.warning("gradlens-otel: the loss is absent, since no Trainer is calling the callback.")
            return
        loop.patches.method(trainer, "training_step", training_step)
        loop.patches.method(trainer, "evaluate", loop.in_phase("eval"))
        loop.patches.method(trainer, "_save_checkpoint", loop.in_phase("checkpoint"))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loop is not None:
            self._loop.log(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loop is not None:
            self._loop.monitor.checkpoint(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close(error)


def _calling_trainer() -> Any:
    """Callbacks are shown neither the Trainer, nor its batches, nor its loss."""
    for frame, _ in walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "train" and hasattr(owner := frame.f_locals.get("self"), "training_step"):
            return owner
    return None
