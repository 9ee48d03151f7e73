"""The parameters that FSDP1 has melted into flat ones, and which are no longer in their modules."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradlens_otel.torch_access.heap import instances


class Unit(NamedTuple):
    state: Any  # the wrapper
    flat: Any
    stand_ins: list[nn.Parameter]  # with each original's shape, and no memory


class FlatParameters:
    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self.units: list[Unit] = []
        self.error: Exception | None = None  # if this torch lays them out in another way
        self.by_module: dict[int, dict[str, Tensor]] = {}
        try:
            for state in {id(one): one for root in roots for one in _wrappers(root)}.values():
                if state._handle is not None:
                    self._add(state, state._handle.flat_param)
        except (AttributeError, TypeError, ValueError) as error:
            self.units, self.by_module, self.error = [], {}, error

    def parameters_of(self, module: nn.Module) -> list[tuple[str, Tensor]]:
        """What the module held before it was wrapped."""
        own: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if self.units:
            own = {name: one for name, one in own.items() if not hasattr(one, "_is_flat_param")}
        return list((own | self.by_module.get(id(module), {})).items())

    def is_current(self) -> bool:
        """False once a parameter was frozen or thawed."""
        return all(
            one.requires_grad == original.requires_grad
            for unit in self.units
            for one, original in zip(unit.stand_ins, _originals(unit.flat), strict=True)
        )

    def _add(self, state: Any, flat: Any) -> None:
        stand_ins = []
        for info, shape, original in zip(flat._param_infos, flat._shapes, _originals(flat), strict=True):
            memoryless = torch.empty(shape, dtype=original.dtype, device="meta")
            stand_ins.append(nn.Parameter(memoryless, original.requires_grad))
            self.by_module.setdefault(id(info.module), {})[info.param_name] = stand_ins[-1]
        for tie in flat._shared_param_infos:
            first = self.by_module[id(tie.prim_module)][tie.prim_param_name]
            self.by_module.setdefault(id(tie.module), {})[tie.param_name] = first
        self.units.append(Unit(state, flat, stand_ins))


def _originals(flat: Any) -> list[Tensor]:
    return flat._params or [flat] * len(flat._param_infos)


def _wrappers(root: nn.Module) -> Iterator[Any]:
    """Those in the model and those around it, which only the heap shows."""
    if (kind := getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)) is None:
        return
    modules = list(root.modules())
    inside = vars(root).get("_is_fsdp_managed_module") and not isinstance(root, kind)
    if inside and not any(hasattr(type(one), "_get_fsdp_state") for one in modules):  # FSDP2 marks them too
        context = (one for one in instances(kind) if "_modules" in vars(one))
        yield from (one for one in context if any(inner is root for inner in one.modules()))
    yield from (one for one in modules if isinstance(one, kind))
