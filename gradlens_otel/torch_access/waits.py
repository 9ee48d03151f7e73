"""Time spent waiting for other ranks. Steps take equally long on all, but a straggler hardly waits."""

import time
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from gradlens_otel.torch_access.hooks.internals import is_capturing
from gradlens_otel.torch_access.stacks import stack_of

_COLLECTIVES = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_DDP_BROADCAST = "_distributed_broadcast_coalesced"


class Waits:
    """DDP's reduction is timed. Other collectives have no hook, so they are found by looking at the stack.

    A GPU's host does not wait in a collective. There the reduction is timed by events, and nothing else is.
    """

    def __init__(self) -> None:
        self._timed: float | None = None
        self._sampled = 0.0
        self._looked: float | None = None
        self._began: Any = None
        self._events: deque[tuple[Any, Any]] = deque(maxlen=256)
        self._on_host = False

    @property
    def seconds(self) -> float | None:
        return None if self._timed is None else self._timed + self._sampled

    def begin_reduction(self, on_gpu: bool, under_ddp: bool) -> None:
        """Call when this rank's own backward is done."""
        self._on_host = not on_gpu
        if not on_gpu:
            self._began = time.perf_counter()
        elif under_ddp and not is_capturing():
            self._began = _event()

    def end_reduction(self) -> None:
        began, self._began = self._began, None
        if isinstance(began, float):
            self._timed = (self._timed or 0.0) + time.perf_counter() - began
        elif began is not None:
            self._events.append((began, _event()))
            while self._events and self._events[0][1].query():
                start, end = self._events.popleft()
                self._timed = (self._timed or 0.0) + start.elapsed_time(end) / 1000

    def look(self, thread: int, now: float) -> None:
        """Call from another thread, at moments unrelated to the steps."""
        before, self._looked = self._looked, now
        if not self._on_host or before is None:
            return
        places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in stack_of(thread, 4))
        if any(module in _COLLECTIVES or function == _DDP_BROADCAST for module, function in places):
            self._sampled += min(now - before, 1.0)


def _event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def collectives_entered() -> int | None:
    """In a hang, the rank that stopped first has entered the fewest. None if the backend keeps no count."""
    try:
        groups = list(dist.distributed_c10d._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups) if groups else None  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None
