"""Error containment: each part of the monitor runs behind a guard, so none can raise into training."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from gradlens_otel.interrupts import pass_on_interrupt

P = ParamSpec("P")
T = TypeVar("T")

# Warnings go through logging, since `warnings.warn` raises under `-W error`.
logger = logging.getLogger("gradlens_otel")

MAX_ERRORS_IN_A_ROW = 5
FIRST_REST, LONGEST_REST = 1.0, 60.0  # seconds for which a failing component is off; it doubles each time


class _Calls(threading.local):
    open = False  # whether this thread is inside a guard


class Status:
    """Whether one part of the monitor gives its figures, and what the user has been told about it."""

    def __init__(self) -> None:
        self.failing = False  # so its guard rests it
        self._unavailable = ""
        self._said: set[str] = set()

    @property
    def reason(self) -> str:
        """Why it gives no figures, as a short label value. Empty while it does."""
        return "errors" if self.failing else self._unavailable

    def unavailable(self, reason: str, message: str = "", level: int = logging.WARNING) -> None:
        """It can give no true figures for now. The user is told `message`, if there is one."""
        self._unavailable = reason
        if message:
            self.say_once(reason, message, level)

    def available(self) -> None:
        self._unavailable = ""

    def say_once(self, topic: str, message: str, level: int = logging.WARNING) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.log(level, "gradlens-otel: %s", message)


class Guard:
    """The way into one part of the monitor: it takes the call's time, and keeps its errors from the caller."""

    def __init__(self, name: str, clock: Callable[[], float], calls: _Calls | None = None) -> None:
        self.name = name
        self.status = Status()
        self.enabled = True
        self.errors = 0
        self.seconds = 0.0
        self.nested_seconds = 0.0  # the part of `seconds` that another guard has counted too
        self._clock = clock
        self._calls = calls or _Calls()
        self._streaks: dict[object, int] = {}  # by function, or one that works would excuse one that fails
        self._rest = self._rest_until = 0.0

    def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Call `function`. Gives None if it raised, or if the component is switched off."""
        if not self.enabled and not self.has_rested():
            return None
        calls = self._calls
        nested = calls.open
        # A thread's clock takes a system call, so it is not read for time that is being counted already.
        start = None if nested and self._clock is time.thread_time else self._clock()
        try:
            calls.open = True
            result = function(*args, **kwargs)
        except Exception as error:
            self.failed(getattr(function, "__qualname__", None), error)
            return None
        finally:
            calls.open = nested
            if start is not None:
                seconds = self._clock() - start
                self.seconds += seconds
                if nested:
                    self.nested_seconds += seconds
        if self._streaks:
            self.worked(getattr(function, "__qualname__", None))
        return result

    def failed(self, key: object, error: Exception) -> None:
        """Count an error of the work that `key` stands for."""
        self.count(error)
        if isinstance(error, OSError | MemoryError):  # a shortage, which may pass at any moment
            return
        self._streaks[key] = self._streaks.get(key, 0) + 1
        if self._streaks[key] >= MAX_ERRORS_IN_A_ROW:
            self.status.say_once("errors", f"{self.name} is off after repeated errors, until it works again.")
            self._rest = min(2 * self._rest or FIRST_REST, LONGEST_REST)
            self.enabled, self.status.failing, self._rest_until = False, True, time.monotonic() + self._rest

    def worked(self, key: object) -> None:
        if self._streaks.pop(key, 0) >= MAX_ERRORS_IN_A_ROW and not self._is_failing():
            self.enabled, self.status.failing, self._rest = True, False, 0.0

    def has_rested(self) -> bool:
        """Switch the component on for another try, if that is due. It is `failing` until the try works."""
        self.enabled = self.enabled or time.monotonic() >= self._rest_until
        return self.enabled

    @contextmanager
    def charged(self) -> Iterator[None]:
        """Count a block's time, once for all the guarded calls in it."""
        nested, self._calls.open, start = self._calls.open, True, self._clock()
        try:
            yield
        finally:
            self._calls.open = nested
            if not nested:
                self.seconds += self._clock() - start

    def count(self, error: BaseException) -> None:
        """Count an error that is no reason to give up, such as a dead collector."""
        pass_on_interrupt(error)
        self.errors += 1
        message = f"{self.name} failed, and training goes on: {type(error).__name__}: {error}"
        self.status.say_once("error", message)
        logger.debug("%s failed", self.name, exc_info=error)

    def _is_failing(self) -> bool:
        return max(self._streaks.values(), default=0) >= MAX_ERRORS_IN_A_ROW


class Health:
    """The guards of one monitor."""

    def __init__(self) -> None:
        self._guards: dict[str, Guard] = {}
        self._calls = _Calls()
        self._seconds = 0.0

    def guard(self, name: str, *, background: bool = False) -> Guard:
        """The guard of a component. A background one is charged its CPU time, not its waiting."""
        if name not in self._guards:
            clock = time.thread_time if background else time.perf_counter
            self._guards[name] = Guard(name, clock, self._calls)
        return self._guards[name]

    @property
    def guards(self) -> list[Guard]:
        return list(self._guards.values())

    @property
    def seconds(self) -> float:
        """All the time that the monitor has taken."""
        self._seconds = max(self._seconds, sum(guard.seconds - guard.nested_seconds for guard in self.guards))
        return self._seconds
