"""Scalars and text, through the user's own SummaryWriter."""

import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gradlens_otel.records import Change
from gradlens_otel.torch_access.heap import instances
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.tracker import PREFIX, Point, Tracker, told

_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


class TensorBoard(Tracker):
    """A second event file in their folder would make TensorBoard stop reading theirs.

    The user's `add_scalar` waits during a flush, and while the writer's queue of ten events is full. So the figures
    of a step are one event, and we flush only once training is over.
    """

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

    def send(self, run: Any, points: dict[str, Point]) -> None:
        library = sys.modules[
            next(kind.__module__ for kind in type(run).__mro__ if kind.__module__ in _MODULES)
        ]
        steps = defaultdict(list)
        for name, (step, value) in points.items():
            steps[step].append(library.scalar(name, value))
        for step, (summary, *others) in steps.items():
            for other in others:
                summary.MergeFrom(other)
            if (file := run.file_writer) is not None:  # or it has been closed
                file.add_summary(summary, step)

    def tell(self, run: Any, change: Change) -> None:
        incident, text = change.incident, " ".join(told(change).split())
        if _is_open(run):  # writing would open it again
            # Indented, so that Markdown leaves it as it is.
            run.add_text(f"{PREFIX}{incident.kind}", f"    {text}", incident.resolved_step or incident.step)

    def _send_last(self) -> None:
        super()._send_last()
        if _is_open(writer := self._writer()):
            writer.flush()


def _is_open(writer: Any) -> bool:
    return bool(getattr(writer, "all_writers", None))


def _is_for_evaluation(writer: Any) -> bool:
    folder = str(getattr(writer, "log_dir", None) or writer.logdir)
    return folder.lower().endswith(("val", "valid", "validation", "test"))
