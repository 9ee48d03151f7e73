"""Notices the steps of the optimizers that train the watched model."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradlens_otel.collectors.courier import Courier
from gradlens_otel.collectors.internals import untraced
from gradlens_otel.collectors.layout import Layout
from gradlens_otel.records import Floats


class Share(NamedTuple):
    """The watched parameters that one optimizer trains."""

    mask: NDArray[np.bool_]
    whole: bool


class Optimizers:
    """One global hook, so that no optimizer needs to be passed, and none holds anything of ours."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._shares: WeakKeyDictionary[Optimizer, tuple[object, Share | None]] = WeakKeyDictionary()
        self._rates: WeakKeyDictionary[Optimizer, list[float | Floats]] = WeakKeyDictionary()
        self._handle: Any = None

    def attach(self, on_step: Callable[[Optimizer], None]) -> None:
        @untraced
        def hook(optimizer: Optimizer, *_: object) -> None:
            on_step(optimizer)

        self._handle = register_optimizer_step_post_hook(hook)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def stepped(self, optimizer: Optimizer, layout: Layout) -> Share | None:
        """Note a step. Gives None for an optimizer that has nothing to do with the model."""
        groups = optimizer.param_groups
        key = (layout.names, [len(group["params"]) for group in groups])
        known = self._shares.get(optimizer)
        if known is None or known[0] != key:
            known = self._shares[optimizer] = (key, _share(optimizer, layout))
        if known[1] is not None:
            rates = (group.get("lr") for group in groups)
            self._rates[optimizer] = [self._courier.number(rate) for rate in rates if rate is not None]
        return known[1]

    def learning_rates(self) -> list[float | Floats]:
        """The rate that each group's last step used, in the order that the optimizers first stepped."""
        return [rate for rates in self._rates.values() for rate in rates]

    def trained(self, layout: Layout) -> NDArray[np.bool_]:
        """The parameters that belong to any optimizer seen so far."""
        mask = np.zeros(len(layout.parameters), bool)
        for _, share in self._shares.values():
            if share is not None and len(share.mask) == len(mask):
                mask |= share.mask
        return mask


def _share(optimizer: Optimizer, layout: Layout) -> Share | None:
    mask = np.zeros(len(layout.parameters), bool)
    for group in optimizer.param_groups:
        mask[[layout.positions[id(p)] for p in group["params"] if id(p) in layout.positions]] = True
    return Share(mask, bool(mask.all())) if mask.any() else None
