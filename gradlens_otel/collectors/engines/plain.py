"""Plain PyTorch, where the gradients are in `.grad` when backward ends. Other engines override what differs."""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from gradlens_otel.collectors.engines.base import WHOLE, LocalGradients, Replicas, Sharding, Unavailable
from gradlens_otel.collectors.hooks.backward import BackwardHooks
from gradlens_otel.collectors.hooks.internals import can_follow_backward, has_peers, world_size
from gradlens_otel.collectors.hooks.patches import Patches
from gradlens_otel.collectors.model.layout import Layout

UNKNOWN_REDUCTION = Unavailable(
    "unknown_reduction",
    "there are several ranks, and no known engine spans them and all parameters. If you reduce the "
    "gradients yourself, call read_gradients() after that",
)
UNKNOWN = Sharding(UNKNOWN_REDUCTION)
CHANGED = (AttributeError, LookupError, TypeError, ValueError)  # what another version's internals raise
_BY_HAND = "Call read_gradients() after it"
gradient_of = attrgetter("grad")


class Plain:
    """One is made for each scan of the model. Of `ENGINES`, the first that claims the model is used."""

    name = "plain"
    patching = False  # it hears from the engine's own methods, and need not hear of backward
    clippable = True  # the parameters' `.grad` give the whole gradient's norm
    stepping = False  # the engine is in its own step, so what torch's optimizers report is a part of that
    on_update: Callable[[Any], object] = bool  # takes what stands for an optimizer after such a step

    def __init__(self, layout: Layout, hooks: BackwardHooks) -> None:
        self._layout, self._hooks = layout, hooks
        self.patches = Patches()

    def claims(self) -> bool:
        return True

    def attach(self, on_ready: Callable[[list[int]], object]) -> Unavailable | None:
        """Have `on_ready` called once gradients are reduced, and not yet clipped, with their order if known."""
        if not can_follow_backward():
            return Unavailable("torch_version", f"this torch does not show the end of backward(). {_BY_HAND}")
        if uses_compiled_autograd():
            return Unavailable("compiled_autograd", f"compiled autograd runs no callbacks. {_BY_HAND}")
        self._hooks.attach(self._layout.leaves, on_ready)
        return None

    def detach(self) -> None:
        self._hooks.detach()
        self.patches.undo()

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        """None if they are not complete yet. `by_hand` is the user's word that they have been reduced."""
        whole = by_hand or not has_peers() or world_size() == 1
        return LocalGradients(list(map(gradient_of, self._layout.parameters)), WHOLE if whole else UNKNOWN)

    def weights(self) -> Sequence[Tensor | None]:
        """This rank's piece of each parameter, as the last `gradients` describes the pieces."""
        return self._layout.parameters

    def replicas(self) -> Replicas | None:
        return None

    def loss_scale(self) -> tuple[Tensor | float, int] | None:
        """If the engine scales the loss by itself: the factor, and the number of steps that it has tried."""
        return None

    def _changed(self, error: Exception) -> Unavailable:
        detail = f"{type(error).__name__}: {error}"
        return Unavailable("engine_version", f"this {self.name} keeps them in an unknown way ({detail})")


def uses_compiled_autograd() -> bool:
    config, module = map(sys.modules.get, ("torch._dynamo.config", "torch._dynamo.compiled_autograd"))
    return bool(
        getattr(config, "compiled_autograd", False) or getattr(module, "compiled_autograd_enabled", False)
    )
