"""How monitors end when nobody closes them: at exit, on SIGTERM, and in a forked child."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any, Protocol

from gradlens_otel.catalog import State
from gradlens_otel.guard import logger


class Closable(Protocol):
    abandoned: bool  # its Monitor is gone, so nobody can log to it

    def close(self, state: State) -> None: ...
    def note_stop(self) -> None: ...
    def after_fork(self) -> None: ...


_open: dict[Closable, bool] = {}  # True for those that handle SIGTERM
_previous_handler: Any = signal.SIG_DFL


def state_after(error: BaseException | None) -> State:
    if error is None or isinstance(error, GeneratorExit | StopIteration):
        return "finished"
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return "finished"
    return "stopped" if isinstance(error, KeyboardInterrupt) else "failed"


def close_abandoned() -> None:
    """Free the ports and models of monitors that were dropped, as when a notebook cell is run again."""
    for session in list(_open):
        if session.abandoned:
            session.close("finished")


def register(session: Closable, handle_sigterm: bool) -> None:
    global _previous_handler
    # Exit handlers run last in, first out: this way ours runs while torch and logging still work.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() is not None:
        _close_with_child(os.getpid())
    if handle_sigterm and threading.current_thread() is not threading.main_thread():
        logger.warning("gradlens-otel: handle_sigterm is ignored, since watch() is not on the main thread.")
    elif handle_sigterm and not any(_open.values()) and signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        _previous_handler = signal.signal(signal.SIGTERM, _on_sigterm) or signal.SIG_DFL
    _open[session] = handle_sigterm


def unregister(session: Closable) -> None:
    if _open.pop(session, False) and not any(_open.values()):
        _restore_handler()


def _restore_handler() -> None:
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, _previous_handler)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    previous = _previous_handler
    # A handler that the user installed later may be calling ours, and then the process is theirs to end.
    fatal = previous == signal.SIG_DFL and signal.getsignal(signal.SIGTERM) is _on_sigterm
    for session, handles in list(_open.items()):
        if handles:
            session.note_stop()
            if fatal:
                session.close("stopped")
    if callable(previous):
        previous(number, frame)
    elif fatal:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + number)  # a container's first process is immune to the default action


def _at_exit() -> None:
    # At a prompt, the last exception is one that the user has long since got over.
    _close_all(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


@functools.cache
def _close_with_child(pid: int) -> None:
    """A child of multiprocessing ends without exit handlers. The cache makes this once for each process."""
    Finalize(None, lambda: _close_all(sys.exception()), exitpriority=0)
    with contextlib.suppress(AttributeError, RuntimeError):  # the latter, if the process is already ending
        threading._register_atexit(_close_if_child_failed)  # type: ignore[attr-defined]


def _close_if_child_failed() -> None:
    """A newer Python has dropped the child's exception before any handler runs, and keeps only its status.

    That is a variable of the frame that ran the child, which is among the callers here.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_qualname != "BaseProcess._bootstrap":
        frame = frame.f_back
    if frame is not None and (status := frame.f_locals.get("exitcode")):
        _close_all(SystemExit(status))


def _close_all(error: BaseException | None) -> None:
    for session in list(_open):
        session.close(state_after(error))


def _after_fork() -> None:
    for session in _open:
        session.after_fork()
    _open.clear()
    _restore_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
