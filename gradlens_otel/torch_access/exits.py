"""How the main program ended, for a monitor that nobody closed. Python does not tell its exit handlers."""

import _sitebuiltins
import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradlens_otel.failures import Answered, failure_of
from gradlens_otel.torch_access.hooks.patches import Patches
from gradlens_otel.torch_access.stacks import stack_of


class UnseenExit(SystemExit):
    """Stands for a `raise SystemExit(...)`, whose status shows nowhere inside the process."""


class ExitWatch:
    def __init__(self) -> None:
        self._last: SystemExit | None = None
        self._program: FrameType | None = next(reversed(stack_of(threading.main_thread().ident or 0)), None)
        self._patches = Patches()
        self._patches.function(sys, "exit", self._exit)
        self._patches.function(_sitebuiltins.Quitter, "__call__", self._exit)  # exit() and quit()

    def close(self) -> None:
        self._patches.undo()

    def ending(self) -> BaseException | None:
        """Call at exit. None if the program ran to its end, whatever it caught on the way."""
        program = self._program
        # At a prompt, the last exception is one that the user has long since got over.
        if hasattr(sys, "ps1") or (program is not None and _has_returned(program)):
            return None
        return getattr(sys, "last_value", None) or self._last or (program and UnseenExit())

    def _exit(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                self._last = _detached(error)
            raise


def _detached(error: SystemExit) -> SystemExit:
    """A copy with no traceback, which would keep the program's tensors alive if the exit is caught."""
    copy = SystemExit(error.code)
    if isinstance(cause := error.__context__, KeyboardInterrupt):
        copy.__context__ = KeyboardInterrupt()
    elif isinstance(cause, Exception):
        copy.__context__ = Answered(failure_of(cause))
    return copy


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
