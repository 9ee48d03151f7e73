"""How monitors end when nobody closes them: at exit, on SIGTERM, and in a forked child."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any, Protocol
from weakref import WeakSet

from gradlens_otel.failures import failure_of
from gradlens_otel.guard import logger
from gradlens_otel.sigterm import Listener, die_of_sigterm
from gradlens_otel.torch_access import exits
from gradlens_otel.torch_access.stacks import callers_variable, stack_of

GRACE = 1.0  # seconds in which the main thread may come to a SIGTERM by itself
_OF_THREAD = "_gradlens_sessions"


class Closable(Protocol):
    abandoned: bool  # its Monitor is gone, so nobody can log to it

    def close(self, error: BaseException | None) -> None: ...
    def note_stop(self) -> None: ...
    def after_fork(self) -> None: ...


_open: dict[Closable, bool] = {}  # True for those that handle SIGTERM
_previous_handler: Any = signal.SIG_DFL
_listener: Listener | None = None
_program: FrameType | None = None  # the main thread's outermost frame, while a run is open
_closing = threading.local()  # `runs` counts the calls of close() that this thread is in
_ending: dict[str, int] = {}  # the thread that ends the process on SIGTERM; `setdefault` picks one


class Terminated(KeyboardInterrupt):
    """Stands for SIGTERM, as what ended a run."""


@contextlib.contextmanager
def closing(session: Closable, error: BaseException | None) -> Iterator[None]:
    """Lets nothing cut a run's end short. A SIGTERM that comes meanwhile ends the process after it.

    A launcher's SIGTERM kills DataLoader workers too, and torch then raises from its SIGCHLD handler.
    """
    handler = signal.getsignal(signal.SIGCHLD)
    torchs = getattr(handler, "__module__", "") == "torch.utils.data._utils.signal_handling"
    silenced = torchs and _open.get(session) and error is not None and _on_main_thread()
    depth = _depth()
    try:
        _closing.runs = depth + 1
        if silenced and error is not None:
            signal.signal(signal.SIGCHLD, lambda *_: None)
            if "killed by signal: Terminated" in failure_of(error).message:
                time.sleep(GRACE)  # Slurm signals one process after another, so ours may be still to come
        yield
    finally:
        _closing.runs = depth
        if silenced:
            signal.signal(signal.SIGCHLD, handler)
        if not depth and _ending.get("thread") == threading.get_ident():
            _end_process()
        _unregister(session)


def close_abandoned() -> None:
    """Free the ports and models of monitors that were dropped, as when a notebook cell is run again."""
    for session in list(_open):
        if session.abandoned:
            session.close(None)


def register(session: Closable, handle_sigterm: bool) -> None:
    global _previous_handler, _listener, _program
    _program = _program or next(reversed(stack_of(threading.main_thread().ident or 0)), None)
    # Exit handlers run last in, first out: this way ours runs while torch and logging still work.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() is not None:
        _close_with_child(os.getpid())
    handler = signal.getsignal(signal.SIGTERM)
    # None is a handler in native code, which could not be called from ours, nor put back.
    handle_sigterm &= handler not in (signal.SIG_IGN, None)
    if handle_sigterm and not _on_main_thread():
        logger.info("gradlens-otel: SIGTERM is not handled, since watch() is not on the main thread.")
    elif handle_sigterm and handler is not _on_sigterm and not (_listener and any(_open.values())):
        _previous_handler = signal.signal(signal.SIGTERM, _on_sigterm)
        with contextlib.suppress(OSError):  # no descriptor is free
            _listener = _listener or Listener(_on_sigterm_in_native_wait)
    if not _on_main_thread():
        _close_with_thread(session)
    _open[session] = handle_sigterm


def _unregister(session: Closable) -> None:
    global _program
    if _open.pop(session, False) and not any(_open.values()):
        _restore_handler()
    if not _open:
        _program = None


def _depth() -> int:
    return getattr(_closing, "runs", 0)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore_handler() -> None:
    global _listener
    if _on_main_thread():
        if signal.getsignal(signal.SIGTERM) is _on_sigterm:
            signal.signal(signal.SIGTERM, _previous_handler)
        listener, _listener = _listener, None
        if listener is not None:
            listener.close()


def _is_fatal() -> bool:
    """A handler that the user installed later may be calling ours, and then the process is theirs to end."""
    return bool(_previous_handler == signal.SIG_DFL and signal.getsignal(signal.SIGTERM) is _on_sigterm)


def _note_stop() -> list[Closable]:
    sessions = [session for session, handles in list(_open.items()) if handles]
    for session in sessions:
        session.note_stop()
    return sessions


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    previous, fatal = _previous_handler, _is_fatal()
    try:
        _note_stop()
        if fatal and _ending.setdefault("thread", threading.get_ident()) != threading.get_ident():
            _outlast_listener()
    finally:
        if fatal and not _depth():  # otherwise a run is being closed, and the process ends after that
            _end_process()
    if callable(previous):
        previous(number, frame)


def _on_sigterm_in_native_wait() -> None:
    _note_stop()
    time.sleep(GRACE)
    if _is_fatal() and _ending.setdefault("thread", threading.get_ident()) == threading.get_ident():
        _end_process()


def _outlast_listener() -> None:
    """The listener's thread is closing the runs, and will end the process. Training must not go on meanwhile."""
    while True:
        with contextlib.suppress(Exception):
            time.sleep(1)


def _end_process() -> None:
    try:
        _closing.runs = _depth() + 1
        for _ in range(8):  # once for each handler that raises before it is silenced
            with contextlib.suppress(Exception):
                for session in _note_stop():
                    session.close(Terminated())
    finally:
        die_of_sigterm()


def ending() -> BaseException | None:
    """What ended the program. For an exit handler."""
    return exits.ending(_program)


def is_exiting() -> bool:
    """Whether the program has ended, and only its exit handlers are left."""
    return not threading.main_thread().is_alive()


def _at_exit() -> None:
    _close_all(ending())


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
    if status := callers_variable("exitcode", lambda code: code.co_qualname == "BaseProcess._bootstrap"):
        _close_all(SystemExit(status))


def _close_with_thread(session: Closable) -> None:
    """An exception that ends a thread reaches no exit handler. One hook serves every thread's sessions."""
    vars(threading.current_thread()).setdefault(_OF_THREAD, WeakSet()).add(session)
    if getattr(threading.excepthook, "func", None) is not _on_thread_error:
        threading.excepthook = functools.partial(_on_thread_error, threading.excepthook)


def _on_thread_error(previous: Callable[[Any], object], ended: Any) -> None:
    try:
        previous(ended)
    finally:
        for session in list(getattr(ended.thread, _OF_THREAD, ())):
            session.close(ended.exc_value)


def _close_all(error: BaseException | None) -> None:
    for session in list(_open):
        session.close(error)


def _after_fork() -> None:
    for session in _open:
        session.after_fork()
    _open.clear()
    _closing.runs = 0
    _ending.clear()
    _restore_handler()


os.register_at_fork(after_in_child=_after_fork)
