"""What `gradlens-otel run` does in each process that imports torch."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from gradlens_otel.failures import failure_of, state_after
from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from gradlens_otel.notes import USES_TORCH, Note, Plan
from gradlens_otel.saving import calls
from gradlens_otel.torch_access.hooks.patches import Patches


def begin() -> None:
    def at_exit() -> None:
        from gradlens_otel import lifecycle

        instrumenter.close(lifecycle.ending())

    def on_start(loop: Any) -> None:
        from gradlens_otel.integrations.trackers import Trackers

        Trackers(loop)
        atexit.unregister(at_exit)  # ours comes before the monitor's, being the later one
        atexit.register(at_exit)

    def about_to_train(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        instrumenter.guard(_watch_start)
        return original(*args, **kwargs)

    patches = Patches()
    patches.function(torch.optim.Optimizer, "__init__", about_to_train)
    if torch.distributed.is_available():
        patches.function(torch.distributed, "init_process_group", about_to_train)
    instrumenter = AutoInstrumenter({}, on_start)
    calls.listen(None)
    if (plan := Plan.given()) is not None:
        atexit.register(_note_exception, plan)
        with suppress(OSError):
            Path(plan.folder, USES_TORCH).touch()


def _watch_start() -> None:
    from gradlens_otel.supervised import startup

    startup.begin()


def _note_exception(plan: Plan) -> None:
    """The parent gets only a status. A launcher's exception also has those of its ranks."""
    if (error := getattr(sys, "last_value", None)) is None or hasattr(sys, "ps1"):
        return
    with suppress(Exception):
        failure = failure_of(error)
        note = Note("exited", os.getpid(), time.time(), state_after(error), [failure.type, failure.message])
        if failure.type == "ChildFailedError":
            note.statuses = {str(one.pid): one.exitcode for one in error.failures.values()}
        elif failure.type == "ProcessExitedException":
            note.statuses = {str(error.pid): error.exit_code}
        note.write(plan.folder)
