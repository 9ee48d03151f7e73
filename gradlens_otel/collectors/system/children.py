"""How much the processes that this one started have grown, such as a loader's workers. Only Linux tells."""

import os
import re
import threading
import time
from collections.abc import Iterable, Iterator

_PERIOD = 0.25  # seconds between two rounds, at least
_SHARE = 0.002  # of a core, that rounds may take
_LONGEST_POLL = 0.01  # seconds; each read may have to wait for the interpreter lock, and the steps must not
_ANONYMOUS = re.compile(rb"^RssAnon:\s*(\d+) kB", re.MULTILINE)


class Children:
    """A forked child begins with its parent's pages, so only what it gains counts. A copy on write gains none."""

    def __init__(self) -> None:
        self._least: dict[int, int] = {}  # bytes, by process
        self._sizes: dict[int, int] = {}
        self._round: Iterator[tuple[int, int]] | None = None
        self._spent = 0.0
        self._due = float("-inf")
        self._any = False

    def poll(self, now: float) -> float | None:
        """Their growth in bytes, when a round over them is complete. None until there has been a child."""
        if now < self._due:
            return None
        began, deadline = time.thread_time(), time.monotonic() + _LONGEST_POLL
        self._round = self._round or _descendants()
        for process, size in self._round:
            self._sizes[process] = size
            if time.monotonic() > deadline:
                self._spent += time.thread_time() - began
                return None
        self._due = now + max(_PERIOD, (self._spent + time.thread_time() - began) / _SHARE)
        sizes, self._sizes, self._round, self._spent = self._sizes, {}, None, 0.0
        self._least = {process: min(size, self._least.get(process, size)) for process, size in sizes.items()}
        self._any |= bool(sizes)
        return float(sum(sizes.values()) - sum(self._least.values())) if self._any else None


def _descendants() -> Iterator[tuple[int, int]]:
    """Each with its anonymous memory. A child is listed under the thread that started it, or else the first."""
    own = os.getpid()
    waiting = _children_of(own, {own, *(thread.native_id or own for thread in threading.enumerate())})
    while waiting:
        process = waiting.pop()
        if found := _ANONYMOUS.search(_read(f"/proc/{process}/status")):  # one that has ended has none
            yield process, 1024 * int(found[1])
            waiting += _children_of(process, [process])


def _children_of(process: int, threads: Iterable[int]) -> list[int]:
    lists = (_read(f"/proc/{process}/task/{thread}/children") for thread in threads)
    return [int(child) for children in lists for child in children.split()]


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
