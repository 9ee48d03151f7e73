"""Plain PyTorch: the gradients are in `.grad` when backward ends."""

import sys
from collections.abc import Callable
from operator import attrgetter

from gradlens_otel.collectors.engines.base import WHOLE, LocalGradients, Sharding, Unavailable
from gradlens_otel.collectors.hooks.backward import BackwardHooks
from gradlens_otel.collectors.hooks.internals import can_follow_backward, has_peers, world_size
from gradlens_otel.collectors.model.layout import Layout

UNKNOWN_REDUCTION = Unavailable(
    "unknown_reduction",
    "there are several ranks, and no DDP or DTensor spans them and all parameters. If you reduce the "
    "gradients yourself, call read_gradients() after that",
)
UNKNOWN = Sharding(UNKNOWN_REDUCTION)
_BY_HAND = "Call read_gradients() after it"
gradient_of = attrgetter("grad")


class Plain:
    def __init__(self, layout: Layout, hooks: BackwardHooks) -> None:
        self._layout, self._hooks = layout, hooks

    def claims(self) -> bool:
        return True

    def attach(self, on_ready: Callable[[list[int]], object]) -> Unavailable | None:
        if not can_follow_backward():
            return Unavailable("torch_version", f"this torch does not show the end of backward(). {_BY_HAND}")
        if uses_compiled_autograd():
            return Unavailable("compiled_autograd", f"compiled autograd runs no callbacks. {_BY_HAND}")
        self._hooks.attach(self._layout.parameters, on_ready)
        return None

    def detach(self) -> None:
        self._hooks.detach()

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        whole = by_hand or not has_peers() or world_size() == 1
        return LocalGradients(list(map(gradient_of, self._layout.parameters)), WHOLE if whole else UNKNOWN)


def uses_compiled_autograd() -> bool:
    config, module = map(sys.modules.get, ("torch._dynamo.config", "torch._dynamo.compiled_autograd"))
    return bool(
        getattr(config, "compiled_autograd", False) or getattr(module, "compiled_autograd_enabled", False)
    )
