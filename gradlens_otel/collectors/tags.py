"""The labels that `mark()` gives to the steps that follow."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradlens_otel.guard import Guard
from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.loop.names import NameLimit, shortened
from gradlens_otel.torch_access import copier as copiers

MOST_TAGS = 100  # names in a run, each of which is a column to a reader
MOST_BYTES = 4096  # of all live tags, as JSON, since each mark stores them all


class Tags:
    """A value that cannot be kept removes its tag, since the one before no longer holds."""

    def __init__(self, guard: Guard) -> None:
        self.live: dict[str, object] = {}  # replaced, and never changed
        self._names = NameLimit("names in mark()", MOST_TAGS, guard)
        self._guard = guard

    def update(self, tags: Mapping[str, object]) -> bool:
        """True if anything has changed."""
        before = self.live
        given = {self._names.admit(name): value for name, value in tags.items()}
        live = {name: value for name, value in before.items() if name not in given}
        # Tags that were live take their room first.
        for name in sorted((name for name in given if name is not None), key=lambda name: name not in before):
            try:
                if (value := self._plain(given[name])) is None:
                    continue
                if len(json.dumps(live | {name: value})) > MOST_BYTES:
                    raise ValueError(f"all tags together may take {MOST_BYTES} bytes. None removes one")
                live[name] = value
            except (TypeError, ValueError, RuntimeError) as error:
                pass_on_interrupt(error)
                self._guard.status.say_once("tag", f"mark() ignores {name[:40]!r}: {str(error)[:200]}.")
        self.live = live
        return live != before

    def _plain(self, value: Any) -> object:
        if isinstance(value, Tensor) and not copiers.on_host(value):
            raise ValueError("reading a tensor on a device would wait")
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
            return value
        return shortened(str(value), "values in mark()", self._guard)
