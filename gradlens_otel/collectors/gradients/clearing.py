"""Whether the loop clears its gradients between two updates."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.guard import Guard
from gradlens_otel.records import Floats
from gradlens_otel.torch_access.copier import HostCopier
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.internals import is_capturing
from gradlens_otel.torch_access.hooks.taps import Taps
from gradlens_otel.torch_access.model.layout import local


class Clearing:
    """Follows one parameter. A new `.grad` was cleared; one that stays is looked at as backward reaches it."""

    def __init__(self, copier: HostCopier, guard: Guard) -> None:
        self.updated = False  # since the last reading
        self.replaced = False  # the last reading's gradient was thrown away before this one's was made
        self.by_hand = True  # no optimizer is known, so each call of log() follows an update
        self._copier = copier
        self._taps = Taps(guard)
        self._tapped = False
        self._last: Callable[[], Tensor | None] = lambda: None
        self._held: float | Floats | None = None
        self._kept: float | Floats = 0.0

    def kept(self, parameter: Tensor) -> float | Floats:
        """Call after backward. Above 0 if this step's gradient was added to the last update's."""
        if (gradient := parameter.grad) is None:
            self.replaced = False
            return 0.0
        same, self._last = self._last() is gradient, weakref.ref(gradient)
        self.replaced = not same
        if self.updated:
            held, self._held, self.updated = self._held, None, False
            self._kept = held if same and held is not None else float(same and self._tapped)
            if same and not self._tapped:
                self._tapped, self.by_hand = True, self.by_hand and not _has_optimizer(parameter)
                self._taps.on_gradient(parameter, lambda _: self._look(parameter.grad))
            elif self._tapped and not same:
                self.stop()
        return self._kept

    def stop(self) -> None:
        self._taps.remove()
        self._tapped, self._held = False, None

    def _look(self, gradient: Tensor | None) -> None:
        if self.updated and self._held is None and not is_capturing():
            gradient = None if gradient is None else local(gradient)
            dense = gradient._values() if gradient is not None and gradient.is_sparse else gradient
            self._held = 0.0 if dense is None else self._copier.number(dense.any())


def _has_optimizer(parameter: Tensor) -> bool:
    """One that has not stepped yet, as in the first window of an accumulation."""
    groups = (group for one in instances(Optimizer) for group in vars(one).get("param_groups", ()))
    return any(member is parameter for group in groups for member in group["params"])
