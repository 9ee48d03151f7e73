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

from gradlens_otel.catalog import State
from gradlens_otel.guard import logger
from gradlens_otel.records import Failure
from gradlens_otel.sigterm import Listener, die_of_sigterm

GRACE = 1.0  # seconds in which the main thread may come to a SIGTERM by itself
_LONGEST_MESSAGE = 300
_OF_THREAD = "_gradlens_sessions"


class Closable(Protocol):
    abandoned: bool  # its Monitor is gone, so nobody can log to it

    def close(self, error: BaseException | None) -> None: ...
    def note_stop(self) -> None: ...
    def after_fork(self) -> None: ...


_open: dict[Closable, bool] = {}  # True for those that handle SIGTERM
_previous_handler: Any = signal.SIG_DFL
_listener: Listener | None = None
_ending: dict[str, int] = {}  # the thread that ends the process on SIGTERM; `setdefault` picks one


class Terminated(KeyboardInterrupt):
    """Stands for SIGTERM, as what ended a run."""


def state_after(error: BaseException | None) -> State:
    if error is None or isinstance(error, GeneratorExit | StopIteration):
        return "finished"
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return "finished"
    return "stopped" if isinstance(error, KeyboardInterrupt) else "failed"


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        error = error.__context__  # which was caught, and answered with sys.exit(1)
    try:
        text = " ".join(str(error)[: 10 * _LONGEST_MESSAGE].split())
    except Exception:
        text = ""
    short = text if len(text) <= _LONGEST_MESSAGE else f"{text[: _LONGEST_MESSAGE - 3]}..."
    return Failure(type(error).__name__[:100], short)


@contextlib.contextmanager
def closing(session: Closable, error: BaseException | None) -> Iterator[None]:
    """A launcher's SIGTERM kills DataLoader workers too, and torch then raises from its SIGCHLD handler.

    That must neither pass for a failure, nor cut short the wait for the last scrape.
    """
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    torchs = getattr(handler, "__module__", "") == "torch.utils.data._utils.signal_handling"
    if not (torchs and _open.get(session) and error is not None and _on_main_thread()):
        yield
        return
    try:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        if "killed by signal: Terminated" in failure_of(error).message:
            time.sleep(GRACE)  # Slurm signals one process after another, so ours may be still to come
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)


def close_abandoned() -> None:
    """Free the ports and models of monitors that were dropped, as when a notebook cell is run again."""
    for session in list(_open):
        if session.abandoned:
            session.close(None)


def register(session: Closable, handle_sigterm: bool) -> None:
    global _previous_handler, _listener
    # Exit handlers run last in, first out: this way ours runs while torch and logging still work.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if multiprocessing.parent_process() is not None:
        _close_with_child(os.getpid())
    if handle_sigterm and not _on_main_thread():
        logger.warning("gradlens-otel: handle_sigterm is ignored, since watch() is not on the main thread.")
    elif handle_sigterm and not any(_open.values()) and signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        _previous_handler = signal.signal(signal.SIGTERM, _on_sigterm) or signal.SIG_DFL
        with contextlib.suppress(OSError):  # no descriptor is free
            _listener = _listener or Listener(_on_sigterm_in_native_wait)
    if not _on_main_thread():
        _close_with_thread(session)
    _open[session] = handle_sigterm


def unregister(session: Closable) -> None:
    if _open.pop(session, False) and not any(_open.values()):
        _restore_handler()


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
        if fatal:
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
        for _ in range(8):  # once for each handler that raises before it is silenced
            with contextlib.suppress(Exception):
                for session in _note_stop():
                    session.close(Terminated())
    finally:
        die_of_sigterm()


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
    _ending.clear()
    _restore_handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
