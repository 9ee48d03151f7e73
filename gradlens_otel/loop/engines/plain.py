"""Plain PyTorch, where the gradients are in `.grad` when backward ends."""

from gradlens_otel.loop.engines.base import UNKNOWN, Engine, gradient_of
from gradlens_otel.loop.engines.pieces import WHOLE, LocalGradients
from gradlens_otel.torch_access.hooks.internals import has_peers, world_size


class Plain(Engine):
    name, can_skip = "plain", True

    def claims(self) -> bool:
        return True

    def gradients(self, by_hand: bool) -> LocalGradients:
        whole = by_hand or not has_peers() or world_size() == 1
        return LocalGradients(list(map(gradient_of, self._layout.parameters)), WHOLE if whole else UNKNOWN)
