"""How much is read at the end of a backward pass. The loss that the pass starts from has a say in that."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradlens_otel.collectors.signals.base import CollectorContext
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.records import Floats
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.hooks.internals import has_peers, is_capturing, no_grad_no_modes

_MEMORY = 0.02  # the share of a new loss in the running means
_UNUSUAL = 8.0  # mean deviations


class ReadingSchedule(Subscriber):
    """With `gradients_every`, most steps rest. One whose loss is seen to be unusual does not.

    On a device, NaN is known only after the update has spread it to every weight. So there the weights are read with
    the gradients, unless the loss has reached the host meanwhile, and is finite.
    """

    listening = False

    def __init__(self, context: CollectorContext) -> None:
        self.every = context.settings.gradients_every
        self.resting = False  # in this step
        self._copier, self._tracker, self._requests = context.copier, context.tracker, context.requests
        self._guard = context.health.guard("gradients")
        self._sent: tuple[Floats | float, int] | None = (
            None  # this pass's loss, and the copier's ticket for it
        )
        self._mean: float | None = None
        self._deviation = 0.0

    def refuse(self, why: str) -> None:
        self.every = 1
        self._guard.status.say_once(
            "every", f"gradients are read on every step in spite of gradients_every, since {why}."
        )

    def plan(self, needed: bool) -> None:
        """Call between two steps."""
        due = needed or self._requests.every_gradient or (self._tracker.step + 1) % self.every == 0
        self.listening = True
        if due == self.resting:
            self.rest(not due)

    def rest(self, resting: bool) -> None:
        """Beside other ranks the hooks go on, since they also time the wait for those."""
        self.resting = resting
        self._tracker.backward.rest(resting and not has_peers())

    def loss_is_finite(self) -> bool:
        """Of a pass on a device, as far as the host knows without waiting."""
        sent, self._sent, self.listening = self._sent, None, True
        if sent is None:
            return False
        self._copier.land()
        return self._copier.landed >= sent[1] and math.isfinite(copiers.settle(sent[0]))

    def backward_begins(self, outputs: Sequence[Any]) -> None:
        self._sent = None
        if len(outputs) != 1 or type(loss := outputs[0]) is not Tensor or loss.numel() != 1:
            return
        if copiers.on_host(loss):
            if self.every > 1:
                self._judge(loss.item())
        elif not self.resting and not is_capturing() and copiers.is_readable(loss):
            self._guard(self._send, loss)

    @no_grad_no_modes
    def _send(self, loss: Tensor) -> None:
        self._sent = self._copier.number(loss), self._copier.sent

    def _judge(self, loss: float) -> None:
        mean = loss if self._mean is None else self._mean
        if self.resting and not abs(loss - mean) <= _UNUSUAL * self._deviation:
            self.rest(False)
        if math.isfinite(loss):
            self._mean = mean + _MEMORY * (loss - mean)
            self._deviation += _MEMORY * (abs(loss - mean) - self._deviation)
