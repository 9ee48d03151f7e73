"""Scalars and text, through the user's own SummaryWriter."""

import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gradlens_otel.heap import instances
from gradlens_otel.records import Change
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.tracker import PREFIX, Point, Tracker, told

_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


class TensorBoard(Tracker):
    """A second event file in their folder would make TensorBoard stop reading theirs."""

    how_to_start = "no SummaryWriter was open"

    def __init__(self, context: Context) -> None:
        self._writer: Callable[[], Any] = lambda: None
        self._search_at, self._search_gap = 0.0, 0.5
        super().__init__(context)

    def find(self) -> Any:
        if not _is_open(self._writer()) and (time.monotonic() >= self._search_at or self._ending.is_set()):
            self._search_gap *= 2  # a search holds up every thread for some milliseconds
            self._search_at = time.monotonic() + self._search_gap
            kinds = filter(None, (getattr(sys.modules.get(name), "SummaryWriter", None) for name in _MODULES))
            if writers := [one for kind in kinds for one in instances(kind) if _is_open(one)]:
                self._writer = weakref.ref(min(writers, key=_is_for_evaluation))
        return writer if _is_open(writer := self._writer()) else None

    def send(self, run: Any, points: dict[str, Point], changes: Sequence[Change]) -> None:
        for name, (step, value) in points.items():
            if _is_open(run):  # writing would open it again
                run.add_scalar(name, value, step)
        for change in changes:
            if _is_open(run):
                text = " ".join(told(change).split())
                # Indented, so that Markdown leaves it as it is.
                run.add_text(
                    f"{PREFIX}{change.incident.kind}",
                    f"    {text}",
                    change.incident.resolved_step or change.incident.step,
                )
        run.flush()


def _is_open(writer: Any) -> bool:
    return bool(getattr(writer, "all_writers", None))


def _is_for_evaluation(writer: Any) -> bool:
    return (
        str(getattr(writer, "log_dir", None) or writer.logdir)
        .lower()
        .endswith(("val", "valid", "validation", "test"))
    )
