"""The time in which Python collects garbage or torch compiles, and why torch compiles again."""

import gc
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate, repeat
from operator import itemgetter, sub
from typing import Any

from gradlens_otel.records import Recompiles
from gradlens_otel.torch_access.hooks.entries import compiled_call
from gradlens_otel.torch_access.hooks.patches import Patches

_LONGEST_REASON = 200  # characters
# Each in the spellings of newer and older versions of torch.
_REASONS = ("get_and_maybe_log_recompilation_reasons", "get_and_maybe_log_recompilation_reason")
_LIMITS = ("exceeds_recompile_limit", "exceeds_cache_size_limit")


class Pauses:
    """`on_compile` gets True as a compilation begins on any thread, and False as it ends, with the reason for it."""

    def __init__(self, on_compile: Callable[[bool, str], None], on_entry: Callable[[], None]) -> None:
        self.gc_seconds: deque[float] = deque([0.0], maxlen=1)  # the total is its one item
        self.compile_seconds = 0.0
        self.recompiles: Recompiles | None = None  # until somebody takes them
        self.follows_compiler = False
        self._on_compile, self._on_entry, self._reason = on_compile, on_entry, ""
        self._began: float | None = None
        self._patches = Patches()
        self._on_collection = _collection_timer(self.gc_seconds)

    def attach(self) -> None:
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)
        self.follow_compiler()

    def detach(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        self._patches.undo()
        self.follows_compiler = False

    def follow_compiler(self) -> None:
        """Once it has been imported. Its own list of callbacks would not do, since `reset()` empties that."""
        frames = sys.modules.get("torch._dynamo.convert_frame")
        handler = getattr(sys.modules.get("torch._dynamo.callback"), "CompilationCallbackHandler", None)
        if self.follows_compiler or handler is None or not hasattr(frames, "convert_frame"):
            return
        self.follows_compiler = True
        self._patches.function(handler, "run_start_callbacks", self._start)
        self._patches.function(handler, "run_end_callbacks", self._end)
        if hasattr(*compiled_call()):
            self._patches.function(*compiled_call(), self._enter)
        for names, wrapper in ((_REASONS, self._note_reason), (_LIMITS, self._note_limit)):
            for name in [name for name in names if hasattr(frames, name)][:1]:
                self._patches.function(frames, name, wrapper)

    def _enter(self, original: Callable[..., Any], /) -> Any:
        self._on_entry()
        return original()

    def _start(self, original: Callable[..., Any], /, *args: Any) -> None:
        self._began = time.monotonic()
        self._on_compile(True, "")
        original(*args)

    def _end(self, original: Callable[..., Any], /, *args: Any) -> None:
        began, self._began = self._began, None
        self.compile_seconds += 0.0 if began is None else time.monotonic() - began
        self._on_compile(False, self._reason)
        original(*args)

    def _note_reason(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        self._reason = first = str(reasons[0]) if isinstance(reasons, list) and reasons else ""
        # It starts with the graph's number, and may end with a line of the user's code and its path.
        reason = first.partition("\n")[0].partition("  #")[0].split(": ", 1)[-1][:_LONGEST_REASON]
        self.recompiles = Recompiles(1, reason.strip(" .")).after(self.recompiles)
        return reasons

    def _note_limit(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, tuple) and result[0] and self.recompiles is not None:
            self.recompiles = Recompiles(-1, gave_up=True).after(self.recompiles)  # that one is not made
        return result


def _collection_timer(total: deque[float]) -> Callable[..., object]:
    """A callback for the collector that runs no bytecode, since Python would swallow an interrupt that came in that.

    It is called with "start" or "stop", and gets the attribute of that name, which moves an iterator on.
    """
    began = deque([time.monotonic()], maxlen=1)
    starts = map(began.append, iter(time.monotonic, None))
    lengths = map(sub, iter(time.monotonic, None), map(itemgetter(0), repeat(began)))
    stops = map(total.append, accumulate(lengths))
    moves = {"start": property(partial(next, starts)), "stop": property(partial(next, stops))}
    return partial(getattr, type("Collections", (), moves)())
