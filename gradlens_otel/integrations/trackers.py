"""The scalars that an unchanged script gives to its experiment tracker."""

import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradlens_otel.integrations.loop import Loop
from gradlens_otel.integrations.trainers import metrics_in
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.torch_access.model.optimizers import parameters_of

_Scalars = Callable[..., Mapping[str, Any]]  # of a method's arguments


def _one(_: object, tag: str, scalar_value: object, *__: object, **___: object) -> dict[str, object]:
    return {tag: scalar_value}


def _group(
    _: object, main_tag: str, tag_scalar_dict: object, *__: object, **___: object
) -> dict[str, object]:
    return {main_tag: tag_scalar_dict}


# Methods, since a script may have bound the modules' functions to names of its own before training began.
_TRACKERS: dict[str, tuple[str, dict[str, _Scalars]]] = {
    "torch.utils.tensorboard.writer": ("SummaryWriter", {"add_scalar": _one, "add_scalars": _group}),
    "tensorboardX.writer": ("SummaryWriter", {"add_scalar": _one, "add_scalars": _group}),
    "wandb.sdk.wandb_run": ("Run", {"_log": lambda _, data, *__, **___: data}),
    "mlflow.tracking.client": (
        "MlflowClient",
        {
            "log_metric": lambda _, run_id, key, value, *__, **___: {key: value},
            "log_batch": lambda _, run_id, metrics=(), *__, **___: {one.key: one.value for one in metrics},
        },
    ),
    "stable_baselines3.common.logger": (
        "Logger",
        {"dump": lambda logger, *_, **__: dict(logger.name_to_value)},
    ),
    "transformers.trainer_callback": (
        "CallbackHandler",
        {"on_log": lambda _, args, state, control, logs, **__: metrics_in(logs)},
    ),
}


class Trackers(Subscriber):
    """Follows those that are loaded, for the thread that made this. One that passes figures on counts alone."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._thread = loop, threading.get_ident()
        self._waiting = dict(_TRACKERS)
        self._modules = 0
        self._inside = self._between = False
        loop.patches.function(Optimizer, "__init__", self._new_optimizer)
        if loop.tracker is not None:
            loop.tracker.subscribe(self)
        self._look()

    def after_update(self, optimizer: Optimizer, trained: object) -> None:
        if trained is not None:
            self._loop.guard(self._look)

    def _new_optimizer(
        self, original: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        """Until this run makes another step, figures may be the next trial's, from before it has learnt anything."""
        original(optimizer, *args, **kwargs)
        if threading.get_ident() == self._thread:
            parameters = self._loop.guard(parameters_of, optimizer) or ()
            self._between |= any(isinstance(one, nn.Parameter) for one in parameters)

    def _look(self) -> None:
        self._between = False
        if len(sys.modules) == self._modules:
            return
        self._modules = len(sys.modules)
        for module, (name, methods) in list(self._waiting.items()):
            if (kind := getattr(sys.modules.get(module), name, None)) is not None:
                del self._waiting[module]
                for method in filter(partial(hasattr, kind), methods):
                    self._loop.patches.function(kind, method, partial(self._call, module, methods[method]))

    def _call(
        self, tracker: str, scalars: _Scalars, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._inside or self._between or threading.get_ident() != self._thread:
            return original(*args, **kwargs)
        self._loop.guard(lambda: self._loop.metrics.add(scalars(*args, **kwargs), tracker))
        self._inside = True
        try:
            return original(*args, **kwargs)
        finally:
            self._inside = False
