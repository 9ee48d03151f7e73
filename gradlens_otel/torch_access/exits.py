"""How the main program ended, for a monitor that nobody closed. Python does not tell its exit handlers.

This is imported with the package, since `sys.exit(main())` looks its function up before any training begins.
"""

import _sitebuiltins
import dis
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_last: SystemExit | None = None


class UnseenExit(SystemExit):
    """Stands for a `raise SystemExit(...)`, whose status shows nowhere inside the process."""


def ending(program: FrameType | None) -> BaseException | None:
    """Call at exit, with the main thread's outermost frame. None if that ran to its end, whatever it caught."""
    # At a prompt, the last exception is one that the user has long since got over.
    if hasattr(sys, "ps1") or (program is not None and _has_returned(program)):
        return None
    return getattr(sys, "last_value", None) or _last or (program and UnseenExit())


def _noting(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        global _last
        try:
            return original(*args, **kwargs)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                _last = _detached(error)
            raise

    return call


def _detached(error: SystemExit) -> SystemExit:
    """A copy with no traceback, which would keep the program's tensors alive if the exit is caught."""
    copy, failures = SystemExit(error.code), sys.modules.get("gradlens_otel.failures")
    if isinstance(cause := error.__context__, KeyboardInterrupt):
        copy.__context__ = KeyboardInterrupt()
    elif isinstance(cause, Exception) and failures is not None:  # else no monitor was ever made
        copy.__context__ = failures.Answered(failures.failure_of(cause))
    return copy


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


sys.exit = _noting(sys.exit)
_sitebuiltins.Quitter.__call__ = _noting(_sitebuiltins.Quitter.__call__)  # type: ignore[method-assign]
