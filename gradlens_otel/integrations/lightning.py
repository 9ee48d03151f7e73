"""For Lightning: `Trainer(callbacks=[GradlensCallback()])`."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from gradlens_otel.config import load_settings
from gradlens_otel.integrations.loop import Loop, planned
from gradlens_otel.integrations.losses import Losses
from gradlens_otel.integrations.sums import added, one_value
from gradlens_otel.monitor import Monitor, watch

if TYPE_CHECKING:
    Callback = object
elif "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback

__all__ = ["GradlensCallback"]


class GradlensCallback(Callback):
    """Takes the settings of `watch`. `monitor` is there from the start of training."""

    def __init__(self, **settings: Any) -> None:
        load_settings(settings)
        self.monitor: Monitor | None = None
        self._settings = settings
        self._loop: Loop | None = None
        self._losses: Losses | None = None  # under manual optimisation
        self._total: Any = None  # otherwise, of this step's batches
        self._batches = self._logged = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("monitor", "_loop", "_losses", "_total"))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        manual = not pl_module.automatic_optimization
        # `max_steps` counts every optimizer's steps.
        steps = -1 if manual and trainer.max_steps > 0 else trainer.estimated_stepping_batches
        self.monitor = watch(pl_module, **planned(steps) | self._settings)
        self._loop = loop = Loop(self.monitor)
        loop.declare_evaluation()
        self._logged, self._total, self._batches = trainer.global_step, None, 0
        self._losses = Losses({"": pl_module}, trainer.optimizers) if manual else None
        loop.patches.method(trainer, "save_checkpoint", loop.in_phase("checkpoint"))
        loop.patches.method(trainer.strategy, "backward", self._backward)  # its hook has the loss scaled
        loop.patches.method(trainer._logger_connector, "log_metrics", self._log_metrics)
        # These enclose the fetch alone. Between the batch hooks come loggers too, which wait for the device.
        epochs = trainer.fit_loop.epoch_loop
        loop.patches.method(epochs, "_on_before_fetch", partial(self._switch_and_call, "data"))
        loop.patches.method(epochs, "_on_after_fetch", partial(self._switch_and_call, None))

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if (loop := self._loop) is None or (losses := self._losses) is None:
            return
        if (slot := losses.slots.get(optimizer) or loop.guard(losses.admit, optimizer)) is not None:
            loop.guard(losses.claim, slot)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (loop := self._loop) is None:
            return
        loop.add_batch(batch)
        if (value := one_value(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)) is not None:
            self._total, self._batches = added(self._total, value), self._batches + 1
        if trainer.global_step == self._logged:
            return
        step = self._logged = trainer.global_step
        loss, batches, self._total, self._batches = self._total, self._batches, None, 0
        if batches and batches != trainer.accumulate_grad_batches:
            # Lightning has divided each by the length of a whole window, even in an epoch's last, shorter one.
            loss = loss * (trainer.accumulate_grad_batches / batches)
        if self._losses is not None:
            loss = claimed if (claimed := self._losses.take()) is not None else loss
            step = trainer.fit_loop.epoch_loop._batches_that_stepped + 1  # as Lightning's loggers count
        loop.log(step, loss, loop.guard(lambda: trainer._results.metrics(True)["log"]) or None)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._switch("eval")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._switch(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(KeyboardInterrupt() if trainer.received_sigterm else exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def _backward(self, original: Callable[..., Any], closure_loss: Any, *args: Any, **kwargs: Any) -> Any:
        if (loop := self._loop) is None:
            return original(closure_loss, *args, **kwargs)
        loop.losses_arrived([closure_loss])
        after = None if self._losses is None else loop.guard(self._losses.backward, [closure_loss])
        result = original(closure_loss, *args, **kwargs)
        if after is not None:
            loop.guard(after)
        return result

    def _log_metrics(self, original: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes an epoch's figures. A training batch's come with its step, and a held-out batch's say little."""
        if self._loop is not None and getattr(original.__self__, "_first_loop_iter", None) is None:
            self._loop.add_metrics(metrics)
        return original(metrics, *args, **kwargs)

    def _switch(self, phase: str | None) -> None:
        if self._loop is not None:
            self._loop.switch(phase)

    def _switch_and_call(self, phase: str | None, original: Callable[[], None]) -> None:
        self._switch(phase)
        original()

    def _close(self, error: BaseException | None) -> None:
        loop, self._loop, self._losses = self._loop, None, None
        if loop is not None:
            loop.close(error)
