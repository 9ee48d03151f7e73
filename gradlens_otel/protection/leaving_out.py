"""Three ways to have an optimizer's step change nothing. Each gives what to call once that step is over."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.protection.snapshots import Contents, TrainingSnapshot
from gradlens_otel.torch_access.hooks.internals import no_grad_no_modes
from gradlens_otel.torch_access.model.optimizers import parameters_of

Finish = Callable[[], None]


def is_torchs(optimizer: Optimizer) -> bool:
    """Those leave a weight with no gradient alone. Another's step may take it for zero, or raise."""
    return str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim.")


def takes_a_flag(optimizer: Optimizer) -> bool:
    """Fused SGD does not until it has its momentum, which a flagged first step would leave as garbage."""
    groups, state = optimizer.param_groups, optimizer.state
    if not (is_torchs(optimizer) and all(group.get("fused") for group in groups)):
        return False
    moving = (one for group in groups if group.get("momentum") for one in group["params"])
    return all(one.grad is None or state.get(one) for one in moving)


def by_flag(optimizer: Any, skips: Tensor) -> Finish:
    """As a GradScaler does: the fused kernel reads the flag on the device."""
    if hasattr(optimizer, "found_inf"):  # the scaler's own, which it takes away
        optimizer.found_inf = torch.maximum(optimizer.found_inf.to(skips.device), skips.float())
        return lambda: None
    optimizer.found_inf = skips.float()
    return lambda: vars(optimizer).pop("found_inf", None)


def by_hiding(optimizer: Optimizer, stand_in: Callable[[Tensor], Tensor | None] = lambda _: None) -> Finish:
    hidden = [(one, one.grad, stand_in(one.grad)) for one in parameters_of(optimizer) if one.grad is not None]
    for parameter, _, other in hidden:
        parameter.grad = other

    def show() -> None:
        for parameter, gradient, _ in hidden:
            parameter.grad = gradient

    return show


@no_grad_no_modes
def by_undoing(optimizer: Optimizer, cap: float) -> Finish | None:
    """The step runs on zeros, and then all that it holds is put back. None if there is no room for the copy."""
    contents = Contents(None, [optimizer])
    if contents.bytes_needed(1, ()) > cap:
        return None
    snapshot = TrainingSnapshot(contents)
    groups = [(group, dict(group)) for one in contents.optimizers for group in one.param_groups]
    show = by_hiding(optimizer, torch.zeros_like)

    def undo() -> None:
        show()
        snapshot.restore()
        for group, values in groups:
            group.clear()
            group.update(values)

    return undo
