"""Whether an interactive interpreter is waiting for its user."""

import sys
import threading
from types import FrameType

# Where a prompt or a notebook's kernel waits. Python's plain prompt has no frame at all.
_WAITS = {
    ("ipykernel.kernelapp", "start"),
    ("IPython.terminal.interactiveshell", "interact"),
    ("_pyrepl.readline", "multiline_input"),
    ("code", "raw_input"),
}


def is_idle(thread: int, frames: list[FrameType]) -> bool:
    """For a thread and its stack. A loop on a thread of its own is idle only once that has ended."""
    if not hasattr(sys, "ps1"):
        return False
    if not frames:
        return True
    places = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
    if thread != threading.main_thread().ident or places.isdisjoint(_WAITS):
        return False
    if (ipython := sys.modules.get("IPython")) is None or (shell := ipython.get_ipython()) is None:
        return True
    # A cell that awaits is on no stack, and a widget's callback is in no cell.
    return shell.displayhook.exec_result is None and all(
        frame.f_globals is not shell.user_ns for frame in frames
    )
