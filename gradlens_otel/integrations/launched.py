"""What `gradlens-otel run` does in each process that imports torch."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch

from gradlens_otel.integrations.auto_instrumenter import AutoInstrumenter
from gradlens_otel.integrations.saves import checkpoint_path


def begin() -> None:
    def at_exit() -> None:
        from gradlens_otel import lifecycle

        instrumenter.close(lifecycle.ending())

    def on_start(loop: Any) -> None:
        from gradlens_otel.integrations.trackers import Trackers

        Trackers(loop)
        atexit.unregister(at_exit)  # ours comes before the monitor's, being the later one
        atexit.register(at_exit)

    def save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = instrumenter.run
        if run is None or (path := run.loop.guard(checkpoint_path, run.roots, *args, **kwargs)) is None:
            return original(*args, **kwargs)
        # A member of an archive has a name too.
        saving = run.loop.in_phase("checkpoint", lambda *_, **__: path if os.path.isfile(path) else None)
        return saving(original, *args, **kwargs)

    instrumenter = AutoInstrumenter({}, on_start)
    instrumenter.patches.function(torch, "save", save)
    torch.save.__module__ = "torch"  # so that it can still be pickled, for a pool of processes
