"""The bounded queue from the training thread to the worker."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from gradlens_otel.collectors.step import Command, Step, Tagged
from gradlens_otel.guard import Health
from gradlens_otel.torch_access.copier import HostCopier
from gradlens_otel.worker.gradient import assemble
from gradlens_otel.worker.sample_builder import SampleBuilder
from gradlens_otel.worker.series.progress import Totals

T = TypeVar("T")

CAPACITY = 1024
_BATCH = 256  # steps at which the worker is woken early


class Inbox:
    """When it is full, the training thread counts a step's totals itself and drops the rest.

    Non-finite steps are still queued, up to twice the capacity. Beyond that they too are only counted.
    """

    def __init__(self, copier: HostCopier, health: Health) -> None:
        self.dropped = 0
        self.totals = Totals()  # of the dropped steps
        self._copier = copier
        self.jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None only wakes the worker
        self._steps: deque[Step | Command] = deque()
        self._excess: deque[Step | Command] = deque()  # until their figures have come from the device
        self._builder = SampleBuilder(health)
        self._guard = health.guard("throughput")

    def __len__(self) -> int:
        return len(self._steps)

    def wake(self) -> None:
        if self.jobs.empty():
            self.jobs.put(None)

    def put(self, step: Step | Command) -> None:
        if len(self._steps) >= _BATCH:
            self.wake()
        if len(self._steps) < CAPACITY and not self._excess:
            self._steps.append(step)
            return
        self._excess.append(step)
        self._copier.land()
        while self._excess and (self._excess[0].ticket <= self._copier.landed or len(self._steps) < CAPACITY):
            self._guard(self._shed, self._excess.popleft())

    def take(self) -> list[Step | Command]:
        """The oldest steps, as far as their figures have landed. One thread at a time calls this."""
        self._copier.land()
        steps, landed, taken = self._steps, self._copier.landed, []
        for _ in range(len(steps)):
            if steps[0].ticket > landed:
                break
            taken.append(steps.popleft())
        return taken

    def _shed(self, step: Step | Command) -> None:
        full = len(self._steps) >= 2 * CAPACITY
        if isinstance(step, Tagged) and full and isinstance(self._steps[-1], Tagged):
            self._steps.pop()  # the steps between the two were dropped
        elif isinstance(step, Step) and len(self._steps) >= CAPACITY:
            samples = self._builder.read([(step, assemble(step.gradient))])
            if full or not (samples[0].nonfinite or samples[0].actions):
                self.totals.add(samples)
                self.dropped += 1
                return
        self._steps.append(step)


def emptied(queue: deque[T]) -> Iterator[T]:
    """Take all items. Each goes to one taker, however many threads take at once."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()
