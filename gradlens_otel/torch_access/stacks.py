"""Reads a thread's stack, from any thread."""

import gc
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, islice, repeat, takewhile
from operator import call, methodcaller
from types import CodeType, FrameType
from typing import Any

from gradlens_otel import guard

_PACKAGE = os.path.dirname(guard.__file__) + os.sep
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEMO = f"{_PACKAGE}demo{os.sep}"


def stack_of(thread: int, most: int | None = None) -> list[FrameType]:
    """The innermost frame comes first. Empty if the thread has ended.

    Python 3.11 may collect garbage inside `sys._current_frames()`, and then deadlocks (CPython's gh-106883).
    So the collector is off meanwhile. Lazy iterators do it all in one call that runs no bytecode, which
    means that no other thread, and no forked child, finds it off.

    Keep a thread's own stack in no variable. That makes a cycle, which holds every frame's tensors.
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


def callers_variable(
    name: str,
    chosen: Callable[[CodeType], bool],
    wanted: Callable[[Any], bool] = lambda value: True,
) -> Any:
    """From the nearest caller that is `chosen`. No other frame's locals are looked at: that keeps its tensors alive."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if chosen(frame.f_code) and wanted(value := frame.f_locals.get(name)):
            return value
        frame = frame.f_back
    return None


def is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen"))


def is_ours(frame: FrameType) -> bool:
    """The demo is a user of the monitor, like any other."""
    file = frame.f_code.co_filename
    return file.startswith(_PACKAGE) and not file.startswith(_DEMO)


def location_in(frames: list[FrameType]) -> str | None:
    """The innermost line of the user's own code. Only the file's name is given, since alerts travel far."""
    theirs = [frame for frame in frames if not is_library(frame.f_code.co_filename) and not is_ours(frame)]
    frame = next(iter(theirs or frames), None)
    if frame is None:
        return None
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"
