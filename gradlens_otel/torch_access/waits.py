"""Time spent waiting for other ranks. Steps take equally long on all, but a straggler hardly waits."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from gradlens_otel.guard import Guard
from gradlens_otel.torch_access.device_clock import DeviceClock
from gradlens_otel.torch_access.stacks import stack_of

_COLLECTIVES = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_DDP_BROADCAST = "_distributed_broadcast_coalesced"
_TIMED_PER_SECOND = 100  # of an engine's waits on a GPU


class Waits:
    """The reduction at the end of backward is timed. On a CPU, other collectives are found by looking at the stack.

    A GPU's host does not wait in a collective. There, events enclose the functions in which the engine has the
    device wait. Where those are many, they take turns, and each stands for those that are left out.
    """

    def __init__(self, guard: Guard) -> None:
        self.clock: DeviceClock[Any] | None = None
        self.timed = self.sampled = 0.0
        self.known = False
        self._guard = guard
        self._looked: float | None = None
        self._began: Any = None
        self._inside = False
        self._steps = self._calls = 0  # the latter in this step
        self._stride = 1

    @property
    def seconds(self) -> float | None:
        return self.timed + self.sampled if self.known else None

    def begin_reduction(self, under_ddp: bool) -> None:
        """Call when this rank's own backward is done."""
        if self.clock is None:
            self._began = time.perf_counter()
        elif under_ddp:
            self._began = self.clock.record()

    def end_reduction(self) -> None:
        began, self._began = self._began, None
        if isinstance(began, float):
            self.add(time.perf_counter() - began)
        elif began is not None and self.clock is not None:
            self.clock.span(began, 1.0)

    def add(self, seconds: float) -> None:
        self.timed, self.known = self.timed + seconds, True

    def around(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for one of those functions."""
        if (clock := self.clock) is None or self._inside:
            return original(*args, **kwargs)
        self._calls += 1
        start = None if (self._calls + self._steps) % self._stride else self._guard(clock.record)
        try:
            self._inside = True
            result = original(*args, **kwargs)
        finally:
            self._inside = False
        if start is not None:
            self._guard(clock.span, start, float(self._stride))
        return result

    def end_step(self, seconds: float) -> None:
        stride = math.ceil(self._calls / max(2, _TIMED_PER_SECOND * seconds)) or 1
        if not self._stride / 2 < stride < 2 * self._stride:  # each change upsets the turns
            self._stride = stride
        self._steps, self._calls = self._steps + 1, 0

    def look(self, thread: int, now: float) -> None:
        """Call from another thread, at moments unrelated to the steps."""
        before, self._looked = self._looked, now
        if self.clock is not None or not self.known or before is None:
            return
        places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in stack_of(thread, 4))
        if any(module in _COLLECTIVES or function == _DDP_BROADCAST for module, function in places):
            self.sampled += min(now - before, 1.0)


def collectives_entered() -> int | None:
    """In a hang, the rank that stopped first has entered the fewest. None if the backend keeps no count."""
    try:
        groups = list(dist.distributed_c10d._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups) if groups else None  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None
