"""What the outputs' own threads share."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from gradlens_otel.guard import Guard
from gradlens_otel.records import Update
from gradlens_otel_exporters.outputs.base import Output
from gradlens_otel_exporters.outputs.randomness import own_random

LEAST_GAP_SECONDS = 1.0  # between two early runs of the action, however many incidents change


def started(guard: Guard, run: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=run, args=arguments, name=f"gradlens-{guard.name}", daemon=True)
    thread.start()
    return thread


def joined(thread: threading.Thread, deadline: float) -> bool:
    thread.join(max(0.0, deadline - time.monotonic()))
    return not thread.is_alive()


class Repeater(Output):
    """An output that runs `action` at once, then every `interval` or when an incident changes, and `final` last.

    An error is counted, and marks the component as failing until a try works. It never gives up, since a
    collector or a mount can come back.
    """

    def __init__(
        self, guard: Guard, interval: float, action: Callable[[], object], final: Callable[[], object]
    ) -> None:
        self._guard = guard
        self._woken, self._ending = threading.Event(), threading.Event()
        self._thread = started(guard, self._run, min(interval, threading.TIMEOUT_MAX), action, final)

    def publish(self, update: Update) -> None:
        if update.changes:
            self._woken.set()

    def end(self) -> None:
        self._woken.set()

    def close(self, deadline: float) -> None:
        self._finish()
        if not joined(self._thread, deadline):
            self._guard.count(TimeoutError("the run ended before its final state was delivered"))

    def _finish(self) -> None:
        self._ending.set()
        self._woken.set()

    def _run(self, interval: float, action: Callable[[], object], final: Callable[[], object]) -> None:
        gap = min(LEAST_GAP_SECONDS, interval)
        while not self._ending.is_set():
            self._guard(self._try, action)
            if not self._ending.wait(gap):
                self._woken.wait(interval - gap)
                self._woken.clear()
        self._guard(self._try, final)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            with own_random():
                action()
        except Exception as error:
            self._guard.count(error)
            self._guard.status.unavailable("errors")
        else:
            if self._guard.status.reason == "errors":
                self._guard.status.available()


@contextlib.contextmanager
def held_back(
    names: Iterable[str], hear: Callable[[logging.LogRecord], None] | None = None
) -> Iterator[None]:
    """Keep what libraries log on this thread out of the user's log. Their own use of them is not affected."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        ours = threading.get_ident() == thread
        if ours and hear:
            hear(record)
        return not ours

    loggers = [logging.getLogger(name) for name in names]
    for logger in loggers:
        logger.addFilter(from_another_thread)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(from_another_thread)
