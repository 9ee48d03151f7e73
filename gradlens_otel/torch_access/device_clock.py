"""A GPU's own times, from events that are polled and never awaited."""

from collections import deque
from typing import Any, Generic, TypeVar

from torch.cuda import Event, current_stream

from gradlens_otel.torch_access.hooks.internals import is_capturing

T = TypeVar("T")

MOST_PENDING = 8192  # events that the device has not reached


class DeviceClock(Generic[T]):
    """Only the threads that train may use it: a question from any other would break a graph's capture."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.pending: deque[tuple[Any, Any, T | float]] = deque()
        self._spare: list[Any] = []
        self.follow_stream()
        self._last = self.record()

    def follow_stream(self) -> None:
        """Asking for the stream costs more than an event does, so it is done once in a step."""
        if not is_capturing():
            self._stream = current_stream(self.device)

    def record(self) -> Any:
        """An event at the end of the device's queue. None where it would become part of a graph."""
        if is_capturing() or len(self.pending) >= MOST_PENDING:
            return None
        event = self._spare.pop() if self._spare else Event(enable_timing=True)
        event.record(self._stream)
        return event

    def lap(self, note: T) -> bool:
        """Time the stretch since the last lap. False if it cannot be ended here, and so goes on."""
        if (event := self.record()) is None:
            return False
        self.pending.append((None, event, note))
        return True

    def span(self, start: Any, weight: float) -> None:
        """Time the stretch since an event that `record` gave."""
        if (event := self.record()) is not None:
            self.pending.append((start, event, weight))

    def poll(self) -> list[tuple[float, T | float]]:
        """The seconds of each stretch that the device has finished, with a lap's note or a span's weight."""
        done = []
        while self.pending and not is_capturing() and self.pending[0][1].query():
            start, end, note = self.pending.popleft()
            if start is None:
                start, self._last = self._last, end
            else:
                self._spare.append(end)
            done.append((0.0 if start is None else start.elapsed_time(end) / 1000, note))
            if start is not None:
                self._spare.append(start)
        return done
