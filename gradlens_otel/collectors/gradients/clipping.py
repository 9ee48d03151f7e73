"""`Monitor.clip_grad_norm_`. It always clips by the gradients as they are at the call, whatever else fails."""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from gradlens_otel.collectors.gradients.norms import Norms
from gradlens_otel.guard import Health
from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.loop.engines import engine_for
from gradlens_otel.loop.engines.base import EngineEvents
from gradlens_otel.torch_access import copier as copiers
from gradlens_otel.torch_access.copier import HostCopier
from gradlens_otel.torch_access.hooks.backward import BackwardHooks
from gradlens_otel.torch_access.hooks.internals import has_peers, is_capturing, no_grad_no_modes, world_size
from gradlens_otel.torch_access.model.layout import Layout, is_a
from gradlens_otel.torch_access.waits import Waits

Measured = tuple[list[Tensor], float | Tensor]  # the gradients, and the norm of them all


class Clipper:
    """Holds the model weakly, so that a closed monitor can still clip and keeps no memory alive."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.roots = {name: weakref.ref(root) for name, root in roots.items()}
        # A root may be a wrapper that the user has dropped.
        self._modules = [weakref.ref(module) for root in roots.values() for module in root.modules()]
        self._copier = HostCopier()
        self._norms = Norms(self._copier)
        self._checked = False

    def __call__(self, max_norm: float) -> Tensor:
        max_norm, parameters = float(max_norm), self._parameters()
        if not self._checked:
            self._refuse_pieces()
            self._checked = True
        if has_peers() and world_size() > 1:
            for root in self._live_roots():
                if is_a(root, "FullyShardedDataParallel"):  # torch's function would see one shard
                    return cast(Tensor, cast(Any, root).clip_grad_norm_(max_norm))
        if (measured := self._measure(parameters)) is not None:
            return _scale(*measured, max_norm)
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    def _refuse_pieces(self) -> None:
        layout = Layout({str(place): root for place, root in enumerate(self._live_roots())})
        hooks = BackwardHooks(Waits(guard := Health().guard("clipping")), guard)
        engine = engine_for(layout, hooks, EngineEvents())
        if not engine.clippable:
            raise RuntimeError(
                f"clip_grad_norm_ cannot see the whole gradient under {engine.name}. Use that engine's own clipping."
            )

    def _live_roots(self) -> list[nn.Module]:
        roots = [root for reference in self.roots.values() if (root := reference()) is not None]
        if len(roots) == len(self.roots):
            return roots
        return [module for reference in self._modules if (module := reference()) is not None]

    def _parameters(self) -> list[Tensor]:
        return list({id(p): p for root in self._live_roots() for p in root.parameters()}.values())

    @no_grad_no_modes
    def _measure(self, parameters: list[Tensor]) -> Measured | None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if are_plain(gradients):
            try:
                self._copier.land()
                self._norms(gradients)
                return gradients, self._norms.total()
            except (RuntimeError, TypeError) as error:
                pass_on_interrupt(error)
        return None


def are_plain(gradients: list[Tensor]) -> bool:
    """Shards are left to torch's function, so that every rank enters the same collectives in any state."""
    return set(map(type, gradients)) == {Tensor} and (copiers.on_host(gradients[0]) or not is_capturing())


@no_grad_no_modes
def _scale(gradients: list[Tensor], total: float | Tensor, max_norm: float) -> Tensor:
    """With the margin that torch uses, and with its results for NaN and infinity."""
    dtype = torch.float64 if gradients[0].dtype is torch.float64 else torch.float32
    if isinstance(total, float):
        if not (factor := max_norm / (total + 1e-6)) >= 1:
            torch._foreach_mul_(gradients, torch.scalar_tensor(factor, dtype=dtype, device="cpu"))
        return torch.scalar_tensor(math.inf if total > _LARGEST[dtype] else total, dtype=dtype, device="cpu")
    groups = defaultdict(list)
    for gradient in gradients:
        groups[gradient.device, gradient.dtype].append(gradient)
    factors = (max_norm / (total + 1e-6)).clamp(max=1).to(dtype)
    for (device, _), group in groups.items():
        torch._foreach_mul_(group, factors.to(device))
    return total.to(dtype)


_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float32, torch.float64)}
