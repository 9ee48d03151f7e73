"""Finds the model that a process trains, with no help from its code."""

import sys
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.loss_graph import leaves


def optimizers() -> list[Optimizer]:
    """The live optimizers, without the wrappers that some frameworks put around them."""
    found = [one for one in instances(Optimizer) if "param_groups" in vars(one)]
    wrapped = {id(value) for one in found for value in vars(one).values() if isinstance(value, Optimizer)}
    return [one for one in found if id(one) not in wrapped]


def trained_model(
    known: list[Optimizer], loss: Tensor | None = None
) -> nn.Module | dict[str, nn.Module] | None:
    """The fewest outermost modules that hold the optimizers' parameters."""
    modules = [one for one in instances(nn.Module) if {"_modules", "_parameters"} <= vars(one).keys()]
    children = {id(child) for module in modules for child in module._modules.values()}
    roots = [module for module in modules if id(module) not in children]
    optimized = (parameter for one in known for group in one.param_groups for parameter in group["params"])
    # FSDP2 shows other parameters than the optimizer's until backward, and those are the loss's leaves.
    chosen = _cover(roots, optimized) or _cover(roots, () if loss is None else leaves(loss))
    if len(chosen) < 2:
        return chosen[0] if chosen else None
    variables = {id(value): name for name, value in reversed(vars(sys.modules["__main__"]).items())}
    named: dict[str, nn.Module] = {}
    for module in chosen:
        name = variables.get(id(module), type(module).__name__)
        named[f"{name}_{len(named)}" if name in named else name] = module
    return named


def _cover(roots: list[nn.Module], parameters: Iterable[Tensor]) -> list[nn.Module]:
    wanted = set(map(id, parameters))
    holds = [({id(p) for p in root.parameters()}, len(list(root.modules())), root) for root in roots]
    chosen = []
    while holds:
        held, _, root = max(holds, key=lambda one: (len(one[0] & wanted), -one[1]))
        if not held & wanted:
            break
        wanted -= held
        chosen.append(root)
    return chosen
