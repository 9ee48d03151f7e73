"""Finds the GradScaler that the loop uses, and reads its factor without waiting for the device."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradlens_otel.records import Floats
from gradlens_otel.torch_access.copier import Capturing, HostCopier
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.stacks import is_ours, stack_of

GradScaler = torch.amp.GradScaler
_OUR_FRAMES = 5  # at the least, below the optimizer's step. Looking at a frame has a cost
_FRAMES = 16  # between a scaler's step and those: torch's wrappers and a framework's


class Scale(NamedTuple):
    """A scaler's state at one moment."""

    factor: float | Floats
    updates: int  # changes with each `scaler.update()`
    unscaled: frozenset[int]  # ids of the optimizers whose gradients are already divided by the factor


class ScalerFinder:
    """An optimizer's step shows the scaler for certain. Until one comes, the calling code gives a hint.

    The hint matters because a run's first steps are often skipped, and a skipped step calls no optimizer.
    """

    def __init__(
        self, given: object, copier: HostCopier, thread: int, of_engine: Callable[[], tuple[Any, int] | None]
    ) -> None:
        """`of_engine` gives the factor of an engine that scales by itself, and its count of steps."""
        if given is not None and not isinstance(given, GradScaler):
            raise TypeError(f"watch(): scaler must be a torch.amp.GradScaler, not a {type(given).__name__}.")
        self.scaler: Any = given
        self.ambiguous = False  # the loop scales its loss, and there are several scalers to choose from
        self._given = given is not None
        self.searched = self._given
        self._copier = copier
        self._thread = thread
        self._of_engine = of_engine

    def factor(self) -> Any:
        """As a tensor or a float, on whichever device it is."""
        own = self._of_engine()
        return own[0] if own else self.scaler._scale

    def scale(self) -> Scale | None:
        if (own := self._of_engine()) is not None:
            return Scale(self._copier.number(own[0]), own[1], frozenset())
        scaler = self.scaler
        if scaler is None or not _in_use(scaler):
            return None
        states = scaler._per_optimizer_states
        unscaled = frozenset(key for key, state in states.items() if state["stage"].name != "READY")
        try:
            return Scale(self._copier.number(scaler._scale), scaler._scale._version, unscaled)
        except Capturing:
            return Scale(math.nan, scaler._scale._version, unscaled)

    def search(self) -> None:
        """Call during a backward pass. The first time, looks for a scaler if the caller mentions one."""
        if self.searched:
            return
        self.searched = True
        # No frame is kept in a variable, or this one would hold itself, and so its callers' gradients.
        # In torch 2.4, collecting such a cycle breaks a DTensor that is still in use.
        callers = [
            frame.f_code
            for frame in stack_of(self._thread)
            if not is_ours(frame) and not frame.f_globals.get("__name__", "").startswith("torch.")
        ]
        if any("scale" in code.co_names for code in callers[:8]):
            found = [scaler for scaler in instances(GradScaler) if _in_use(scaler)]
            self.scaler = found[0] if len(found) == 1 else None
            self.ambiguous = len(found) > 1

    def confirm(self, optimizer: object) -> bool:
        """Call during an optimizer's step. True if it shows that another scaler, or none, is in charge."""
        known = self.scaler
        in_charge = known is not None and id(optimizer) in getattr(known, "_per_optimizer_states", ())
        if self._given or in_charge:
            return False
        found = None
        frame: Any = sys._getframe(_OUR_FRAMES)
        for _ in range(_FRAMES):
            # Only these frames' locals are looked at: looking keeps a frame's tensors alive.
            if frame.f_code.co_name == "step" and "_per_optimizer_states" in frame.f_code.co_names:
                found = frame.f_locals.get("self")
                break
            if (frame := frame.f_back) is None:
                break
        changed = found is not known or self.ambiguous
        self.scaler, self.ambiguous, self.searched = found, False, True
        return changed


def _in_use(scaler: Any) -> bool:
    return bool(getattr(scaler, "_enabled", False)) and getattr(scaler, "_scale", None) is not None
