"""Tells the user's interruptions from our own errors.

A signal handler runs between any two bytecodes of the main thread, ours too. What it raises is meant for the
user's code, whatever its type.
"""

import inspect
import signal
import threading
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FrameType


def pass_on_interrupt(error: BaseException) -> None:
    """Raise `error` again if a signal handler raised it. Call this wherever an error is about to be contained."""
    if threading.current_thread() is not threading.main_thread():
        return
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    for interrupted, frame in pairwise(frames):
        if frame.f_code in installed or _was_given(frame, interrupted):
            raise error


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler that has uninstalled itself still shows by its arguments, which end with the frame below."""
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest) if rest else ()
    given = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
    return any(value is interrupted for value in given)


def _code_of(handler: object) -> CodeType | None:
    return getattr(getattr(handler, "func", handler), "__code__", None)  # `func` is a partial's
