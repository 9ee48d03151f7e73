"""For Accelerate: `attach(accelerator)`, after `accelerator.prepare(...)`."""

from collections.abc import Callable
from typing import Any

from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from gradlens_otel.monitor import Monitor

__all__ = ["attach"]


def attach(accelerator: Any, **settings: Any) -> Monitor:
    """Monitor the prepared models until `accelerator.end_training()` or the exit. Takes the settings of `watch`."""
    models = accelerator._models
    if not models:
        raise ValueError("attach() found no model. Call it after accelerator.prepare().")
    model = models[0] if len(models) == 1 else {f"model{index}": one for index, one in enumerate(models)}
    instrumenter = AutoInstrumenter(settings)
    try:
        loop = instrumenter.start(model, [wrapper.optimizer for wrapper in accelerator._optimizers])
    except BaseException:
        instrumenter.close()
        raise

    def end_training(original: Callable[[], None]) -> None:
        instrumenter.close()
        original()

    loop.patches.method(accelerator, "end_training", end_training)
    return loop.monitor
