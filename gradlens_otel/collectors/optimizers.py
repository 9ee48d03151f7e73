"""Notices the steps of the optimizers that train the watched model."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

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


@dataclass(slots=True)
class _Known:
    optimizer: "weakref.ref[Optimizer]"
    key: object
    share: Share | None
    rates: list[float | Floats]


class Optimizers:
    """One global hook, so that no optimizer needs to be passed, and none holds anything of ours."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._known: dict[int, _Known] = {}  # by id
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
        key: list[object] = [layout.names]
        rates = []
        for group in optimizer.param_groups:
            key.append(len(group["params"]))
            if (rate := group.get("lr")) is not None:
                rates.append(rate if type(rate) is float else self._courier.number(rate))
        known = self._known.get(id(optimizer))
        if known is None or known.key != key or known.optimizer() is not optimizer:
            self._known = {other: old for other, old in self._known.items() if old.optimizer() is not None}
            known = self._known[id(optimizer)] = _Known(
                weakref.ref(optimizer), key, _share(optimizer, layout), []
            )
        if known.share is not None:
            known.rates = rates
        return known.share

    def learning_rates(self) -> list[float | Floats]:
        """The rate that each group's last step used, in the order that the optimizers first stepped."""
        rates = []
        for known in self._known.values():
            if known.optimizer() is not None:
                rates += known.rates
        return rates

    def trained(self, layout: Layout) -> NDArray[np.bool_]:
        """The parameters that belong to any optimizer seen so far."""
        mask = np.zeros(len(layout.parameters), bool)
        for known in self._known.values():
            if (
                known.share is not None
                and len(known.share.mask) == len(mask)
                and known.optimizer() is not None
            ):
                mask |= known.share.mask
        return mask


def _share(optimizer: Optimizer, layout: Layout) -> Share | None:
    mask = np.zeros(len(layout.parameters), bool)
    for group in optimizer.param_groups:
        mask[[layout.positions[id(p)] for p in group["params"] if id(p) in layout.positions]] = True
    return Share(mask, bool(mask.all())) if mask.any() else None
