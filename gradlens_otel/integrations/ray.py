"""For Ray Train: `TorchTrainer(monitored(train_func), ...)`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gradlens_otel.config import load_settings

__all__ = ["monitored"]

P = ParamSpec("P")
T = TypeVar("T")


def monitored(train_func: Callable[P, T], **settings: Any) -> Callable[P, T]:
    """The same function, monitored on each worker while it runs. Takes the settings of `watch`."""
    load_settings(settings)

    @functools.wraps(train_func)
    def train(*args: P.args, **kwargs: P.kwargs) -> T:
        from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter

        instrumenter = AutoInstrumenter(settings, on_start=_follow_reports)
        try:
            return train_func(*args, **kwargs)
        finally:  # Ray kills its workers, so there is no exit at which to close
            instrumenter.close(sys.exception())

    return train


def _follow_reports(loop: Any) -> None:
    saving = loop.in_phase("checkpoint", _stored)
    loop.overrule_saves()

    def report(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("checkpoint", args[1] if len(args) > 1 else None) is None:
            return original(*args, **kwargs)
        return saving(original, *args, **kwargs)

    loop.patches.function(sys.modules["ray.train"], "report", report)


def _stored(*_: Any, **__: Any) -> str:
    """Ray moves a checkpoint into its storage, and does not tell the worker under what name."""
    return f"Ray experiment {sys.modules['ray.train'].get_context().get_experiment_name()}"
