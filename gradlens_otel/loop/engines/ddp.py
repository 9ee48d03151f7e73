"""DistributedDataParallel: every rank holds the whole gradient, once a backward outside `no_sync` has ended."""

import weakref
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from gradlens_otel.loop.engines.base import UNKNOWN, Engine, gradient_of
from gradlens_otel.loop.engines.pieces import WHOLE, LocalGradients, Replicas, Sharding, Unavailable
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.internals import has_peers, ranks_of, world_size
from gradlens_otel.torch_access.model.layout import Layout, local


class Ddp(Engine):
    name, can_skip = "ddp", True
    _wrappers: "tuple[weakref.ref[DistributedDataParallel], ...]" = ()
    _key: object = None
    _sharding = WHOLE

    def claims(self) -> bool:
        self._find_wrappers()
        return bool(self._wrappers)

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        for reference in () if by_hand else self._wrappers:
            one = reference()
            if one and not (one.require_backward_grad_sync or one.require_forward_param_sync):
                return None
        gradients = list(map(gradient_of, self._layout.parameters))
        key = (by_hand, [None if one is None else getattr(one, "placements", ()) for one in gradients])
        if key != self._key:
            alone = not has_peers() or world_size() == 1
            self._key, self._sharding = key, WHOLE if alone else self._work_out(gradients, by_hand)
        return LocalGradients(list(map(local, gradients)) if any(key[1]) else gradients, self._sharding)

    def replicas(self) -> Replicas | None:
        """Under local SGD they are meant to part between two averagings."""
        wrappers = [one for reference in self._wrappers if (one := reference()) is not None]
        hooks = [hook for one in wrappers for hook, _ in getattr(one, "_comm_hooks", ())]
        if not wrappers or any("localSGD" in getattr(hook, "__name__", "") for hook in hooks):
            return None
        group = wrappers[0].process_group
        reduced = set().union(*(reduced_by(one) for one in wrappers if one.process_group is group))
        alike = {i: one for i, one in enumerate(self._layout.parameters) if id(one) in reduced}
        return Replicas(ranks_of(group), alike)

    def _find_wrappers(self) -> None:
        self._wrappers = tuple(map(weakref.ref, wrappers_of(self._layout)))
        self.under_ddp = bool(self._wrappers)

    def _span(self) -> int:
        """The number of ranks that train these parameters."""
        return world_size()

    def _work_out(self, gradients: list[Any], by_hand: bool) -> Sharding:
        return UNKNOWN if not by_hand and self._span() > 1 and self._has_unreduced(gradients) else WHOLE

    def _has_unreduced(self, gradients: list[Any]) -> bool:
        """Whether some plain gradient is in no wrapper that spans those ranks."""
        reduced: set[int] = set()
        for wrapper in filter(None, (reference() for reference in self._wrappers)):
            if world_size(wrapper.process_group) == self._span():
                reduced |= reduced_by(wrapper)
        pairs = zip(self._layout.parameters, gradients, strict=True)
        plain = (p for p, one in pairs if one is not None and not hasattr(one, "placements"))
        return any(id(parameter) not in reduced for parameter in plain)


def wrappers_of(layout: Layout) -> list[Any]:
    """The model may have been wrapped after `watch`, and then only the heap tells."""
    found = instances(DistributedDataParallel) if has_peers() else ()
    return [one for one in found if reduced_by(one) & layout.positions.keys()]


def reduced_by(wrapper: Any) -> set[int]:
    return {id(parameter) for parameter in getattr(wrapper, "_module_parameters", ())}
