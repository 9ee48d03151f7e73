"""Whether an interactive interpreter is waiting for its user, or is busy with something other than training."""

import functools
import sys
import threading
import time
from types import FrameType
from typing import Any

# Where a prompt or a notebook's kernel waits. Python's plain prompt has no frame at all.
_WAITS = {
    ("ipykernel.kernelapp", "start"),
    ("IPython.terminal.interactiveshell", "interact"),
    ("_pyrepl.readline", "multiline_input"),
    ("code", "raw_input"),
}

_cell_began = 0.0


def follow_cells() -> None:
    if (shell := _shell()) is not None:
        _listen(shell)


def in_later_cell(thread: int, progress: float) -> bool:
    """Whether the cell that is running began after the last step."""
    return thread == threading.main_thread().ident and _cell_began > progress


def is_idle(thread: int, frames: list[FrameType]) -> bool:
    """For a thread and its stack. A loop on a thread of its own is idle only once that has ended."""
    if any(
        frame.f_globals.get("__name__") == "pdb" and frame.f_code.co_name == "interaction" for frame in frames
    ):
        return True
    if not hasattr(sys, "ps1"):
        return False
    if not frames:
        return True
    places = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
    if thread != threading.main_thread().ident or places.isdisjoint(_WAITS):
        return False
    if (shell := _shell()) is None:
        return True
    # A cell that awaits is on no stack, and a widget's callback is in no cell.
    return shell.displayhook.exec_result is None and all(
        frame.f_globals is not shell.user_ns for frame in frames
    )


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


@functools.cache
def _listen(shell: Any) -> None:
    def note(*_: object) -> None:
        global _cell_began
        _cell_began = time.monotonic()

    shell.events.register("pre_run_cell", note)
