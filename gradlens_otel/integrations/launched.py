"""What `gradlens-otel run` does in each process that imports torch."""

import atexit
import sys
from collections.abc import Callable
from typing import Any

from gradlens_otel.integrations.automatic import Automatic


def begin() -> None:
    exits: list[SystemExit] = []

    def note_exit(original: Callable[..., Any], code: Any = None) -> None:
        exits[:] = [SystemExit(code)]
        exits[0].__context__ = sys.exception()
        original(code)

    def at_exit() -> None:
        if exits and not hasattr(sys, "last_value"):
            automatic.close(exits[0])

    def on_start(loop: Any) -> None:
        # An exit handler is not told the exit status. Ours comes before the monitor's, being the later one.
        loop.patches.function(sys, "exit", note_exit)
        atexit.register(at_exit)

    automatic = Automatic({}, on_start)
