"""The optimizers that train the watched model."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from gradlens_otel.records import Floats
from gradlens_otel.torch_access.copier import Capturing, HostCopier
from gradlens_otel.torch_access.model.layout import Layout

_rates_of = attrgetter("rates")


class OptimizerMask(NamedTuple):
    """The watched parameters that one optimizer trains."""

    mask: NDArray[np.bool_]
    whole: bool


@dataclass(slots=True)
class _Known:
    optimizer: "weakref.ref[Optimizer]"
    key: object
    share: OptimizerMask | None
    rates: list[float | Floats]


class Optimizers:
    """It is told of every step in the process, so no optimizer needs to be passed or holds anything of ours.

    If the user has `given` some, those train the model, even through copies of its weights, and no other does.
    """

    def __init__(self, copier: HostCopier, given: Sequence[Optimizer]) -> None:
        self.given = weakref.WeakSet(given) if given else None
        self._copier = copier
        # Of each group's last step, in the order that optimizers first stepped.
        self.rates: list[float | Floats] = []
        # By id. Any thread's optimizer comes here, so these are replaced and never changed.
        self._known: dict[int, _Known] = {}
        self._unrelated: dict[int, _Known] = {}
        self.latest: Callable[[], Optimizer | None] = lambda: None  # the last of ours that stepped

    def stepped(self, optimizer: Optimizer, layout: Layout) -> OptimizerMask | None:
        """Note a step. Gives None for an optimizer that has nothing to do with the model."""
        key: list[object] = [layout.names]
        for group in optimizer.param_groups:
            key.append(len(group["params"]))
        known = self._known.get(id(optimizer)) or self._unrelated.get(id(optimizer))
        if known is None or known.key != key or known.optimizer() is not optimizer:
            known = self._meet(optimizer, key, layout)
        if known.share is not None:
            rates = known.rates = []
            self.latest = known.optimizer
            try:
                for group in optimizer.param_groups:
                    if (rate := group.get("lr")) is not None:
                        rates.append(rate if type(rate) is float else self._copier.number(rate))
            except Capturing:  # replays call no hook, so the rates that they use stay unknown
                rates.clear()
            self.rates = list(chain.from_iterable(map(_rates_of, self._known.values())))
        return known.share

    def trained(self, layout: Layout) -> NDArray[np.bool_]:
        """The parameters that belong to any optimizer seen so far."""
        mask = np.zeros(len(layout.parameters), bool)
        for known in _alive(self._known).values():
            if known.share is not None and len(known.share.mask) == len(mask):
                mask |= known.share.mask
        return mask

    def _meet(self, optimizer: Optimizer, key: object, layout: Layout) -> _Known:
        share = _share(optimizer, layout)
        if self.given is not None and isinstance(optimizer, Optimizer):
            if optimizer not in self.given:
                share = None
            elif share is None:
                share = OptimizerMask(np.ones(len(layout.parameters), bool), True)
                layout.note_copies()
        known = _Known(weakref.ref(optimizer), key, share, [])
        if known.share is None and id(optimizer) not in self._known:
            self._unrelated = _alive(self._unrelated) | {id(optimizer): known}
        else:
            self._known = _alive(self._known) | {id(optimizer): known}
        return known


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_of(given: object) -> list[Optimizer]:
    """The argument of `watch`, without the wrappers of Accelerate and Lightning."""
    found = []
    for one in () if given is None else given if isinstance(given, list | tuple) else [given]:
        while isinstance(inner := getattr(one, "optimizer", None), Optimizer) and inner is not one:
            one = inner
        if not isinstance(one, Optimizer):
            kind = type(one).__name__
            raise TypeError(f"watch(): optimizer must be one of torch's, or a list, not a {kind}.")
        found.append(one)
    return found


def _alive(known: dict[int, _Known]) -> dict[int, _Known]:
    return {key: one for key, one in known.items() if one.optimizer() is not None}


def _share(optimizer: Optimizer, layout: Layout) -> OptimizerMask | None:
    mask = np.zeros(len(layout.parameters), bool)
    mask[[position for one in parameters_of(optimizer) for position in layout.members(one)]] = True
    return OptimizerMask(mask, bool(mask.all())) if mask.any() else None
