"""The events of a training loop, in the order in which a step has them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.loop.engines.pieces import LocalGradients, Unavailable
from gradlens_otel.torch_access.model.optimizers import OptimizerMask


class Subscriber:
    """Hears of the events that it overrides, on the thread that has them. It must not raise."""

    listening = True  # while this is false, it is spared the calls for backward, gradients and updates

    def batch_arrived(self, batch: object) -> None:
        """Only an integration sees batches."""

    def forward_begins(self) -> None:
        """Modules are hooked on sampled steps only, so only those have this event."""

    def losses_arrived(self, losses: Sequence[Tensor]) -> None:
        """Just before their backward pass, so they still have their graphs. Only an integration sees this."""

    def backward_begins(self, outputs: Sequence[Any]) -> None:
        """Of any pass on the training thread, that of `autograd.grad` too. The graph still has what it saved."""

    def gradients_ready(self, gradients: LocalGradients | Unavailable | None, order: list[int]) -> None:
        """They are reduced, and not yet clipped. None if the pass has left them incomplete, as under `no_sync`."""

    def before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """It may give other `(args, kwargs)` for the step. See `StepTracker.intercept`."""

    def after_update(self, optimizer: Optimizer, trained: OptimizerMask | None) -> None:
        """Any optimizer of the process has stepped. `trained` is None unless that was an update of the model."""

    def after_engine_step(self) -> None:
        """An engine with a step of its own has made it, whether it applied the update or skipped it."""
