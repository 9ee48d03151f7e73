"""Reads a thread's stack, from any thread."""

import gc
import sys
from collections.abc import Iterator
from itertools import accumulate, chain, islice, repeat, takewhile
from operator import call, methodcaller
from types import FrameType
from typing import Any


def stack_of(thread: int, most: int | None = None) -> list[FrameType]:
    """The innermost frame comes first. Empty if the thread has ended.

    Python 3.11 may collect garbage inside `sys._current_frames()`, and then deadlocks (CPython's gh-106883).
    So the collector is off meanwhile. Lazy iterators do it all in one call that runs no bytecode, which
    means that no other thread, and no forked child, finds it off.
    """
    top: Iterator[Any] = map(methodcaller("get", thread), map(call, [sys._current_frames]))
    frames = islice(takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr)), most)
    if not gc.isenabled():
        return list(frames)
    try:
        return list(filter(None, chain(map(call, [gc.disable]), frames, map(call, [gc.enable]))))
    except BaseException:
        gc.enable()
        raise
