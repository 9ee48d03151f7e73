"""For Lightning: `Trainer(callbacks=[GradlensCallback()])`."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from gradlens_otel.config import load_settings
from gradlens_otel.integrations.loop import Loop, planned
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
        self._logged = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"monitor": None, "_loop": None}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.monitor = watch(pl_module, **planned(trainer.estimated_stepping_batches) | self._settings)
        self._loop = loop = Loop(self.monitor)
        self._logged = trainer.global_step
        saving = loop.in_phase("checkpoint", lambda _, filepath, *__, **___: filepath)
        loop.patches.method(trainer, "save_checkpoint", saving)
        # These enclose the fetch alone. Between the batch hooks come loggers too, which wait for the device.
        epochs = trainer.fit_loop.epoch_loop
        loop.patches.method(epochs, "_on_before_fetch", partial(self._switch_and_call, "data"))
        loop.patches.method(epochs, "_on_after_fetch", partial(self._switch_and_call, None))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (loop := self._loop) is not None:
            # Lightning has already divided this by the number of micro-batches.
            loop.add_loss(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
            loop.add_batch(batch)
            if trainer.global_step != self._logged:
                self._logged = trainer.global_step
                loop.log(trainer.global_step)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._switch("eval")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._switch(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(KeyboardInterrupt() if trainer.received_sigterm else exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def _switch(self, phase: str | None) -> None:
        if self._loop is not None:
            self._loop.switch(phase)

    def _switch_and_call(self, phase: str | None, original: Callable[[], None]) -> None:
        self._switch(phase)
        original()

    def _close(self, error: BaseException | None) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close(error)
