"""What the outputs' own threads share."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from gradlens_otel.guard import Guard

LEAST_GAP_SECONDS = 1.0  # between two early turns, however many incidents change


class Repeater:
    """Runs `action` at once, then every `interval` or when woken, and `final` at the end.

    An error is counted, and marks the component as failing until a turn works. It never gives up, since a
    collector or a mount can come back.
    """

    def __init__(
        self, guard: Guard, interval: float, action: Callable[[], object], final: Callable[[], object]
    ) -> None:
        self._guard = guard
        self._interval = min(interval, threading.TIMEOUT_MAX)
        self._action = action
        self._final = final
        self._woken = threading.Event()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"gradlens-{guard.name}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def end(self) -> None:
        self._ending.set()
        self._woken.set()

    def wait(self, deadline: float) -> None:
        """Wait for the end, until `deadline` on the monotonic clock."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._guard.count(TimeoutError("the run ended before its final state was delivered"))

    def _run(self) -> None:
        while not self._ending.is_set():
            self._guard(self._turn, self._action)
            gap = min(LEAST_GAP_SECONDS, self._interval)
            if not self._ending.wait(gap):
                self._woken.wait(self._interval - gap)
                self._woken.clear()
        self._guard(self._turn, self._final)

    def _turn(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self._guard.count(error)
            self._guard.reason = "errors"
        else:
            if self._guard.reason == "errors":
                self._guard.available()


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
