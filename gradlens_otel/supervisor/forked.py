"""Work in a forked process, whose memory, errors and hangs are not the parent's."""

import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from gradlens_otel.supervisor.signals import Signals

T = TypeVar("T")


def say(message: str) -> None:
    with suppress(OSError, ValueError):
        print(f"gradlens-otel: {message}", file=sys.stderr, flush=True)


class Forked(Generic[T]):
    """`work` yields its answer, and may then go on with what nobody has to wait for."""

    def __init__(self, work: Callable[[], Iterator[T]], signals: Signals) -> None:
        self._signals = signals
        self._pipe, theirs = os.pipe()
        self._pid = os.fork()
        if self._pid:
            os.close(theirs)
            return
        try:
            signals.leave_to_parent()
            os.environ["OPENBLAS_NUM_THREADS"] = "1"
            for answer in work():
                os.write(theirs, pickle.dumps(answer))  # small enough to arrive whole
        except Exception as error:
            say(f"the run's end could not be handled: {type(error).__name__}: {error}")
        finally:
            os._exit(0)

    def answer(self, patience: float) -> T | None:
        content = self._read(patience, ())
        return pickle.loads(content) if content else None

    def finish(self, patience: float) -> None:
        """A signal to stop cuts the wait short."""
        while self._read(patience, self._signals.stops):
            pass
        with suppress(OSError):
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
        os.close(self._pipe)

    def _read(self, patience: float, until: tuple[int, ...]) -> bytes:
        began, signals = time.monotonic(), self._signals
        os.set_blocking(self._pipe, False)
        while (left := began + patience - time.monotonic()) > 0:
            with suppress(BlockingIOError):
                return os.read(self._pipe, 1 << 16)
            signals.wait(left, self._pipe)
            if any(signals.received.get(number, 0) > began for number in until):
                break
        return b""
