"""Metrics and alerts, in the user's Weights & Biases run."""

import sys
from typing import Any

from gradlens_otel.records import Change
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.tracker import PREFIX, Point, Tracker, told

_LEAST_WAIT = 0.001  # seconds in which W&B drops an alert of the same title; it takes 0 for a minute


class WeightsAndBiases(Tracker):
    """W&B's own step only rises, and it drops a row that comes late. So ours join the row that the user's next
    `log` completes, with axes of their own that hold the training step."""

    how_to_start = "no run was active. Call wandb.init() first"

    def __init__(self, context: Context) -> None:
        self._row: object = None  # that has our last figures
        self._defined: set[tuple[str, str]] = set()
        self._unfinished: dict[str, Point] = {}
        super().__init__(context)

    def find(self) -> Any:
        return getattr(sys.modules.get("wandb"), "run", None)

    def can_take_figures(self, run: Any) -> bool:
        return _row_of(run) != self._row

    def tell(self, run: Any, change: Change) -> None:
        incident = change.incident
        news = incident.severity if incident.resolved_step is None else "ended"
        level = {"critical": "ERROR", "ended": "INFO"}.get(news, "WARN")
        run.alert(f"{incident.kind} at step {incident.step}: {news}", told(change)[:4000], level, _LEAST_WAIT)

    def send(self, run: Any, points: dict[str, Point]) -> None:
        figures: dict[str, float] = {}
        # The last figures go into a row that has some already, whose peaks must stay.
        if _row_of(run) == self._row:
            peaks = ((name, one) for name, one in self._unfinished.items() if name.endswith("_max"))
            points = points | {name: one for name, one in peaks if one.value > points.get(name, one).value}
        for name, (step, value) in points.items():
            figure = name.removeprefix(PREFIX).partition("/")[0]
            apart = figure.endswith("_max") or name.count("/") > 1
            axis = f"{PREFIX}step_of/{figure}" if apart else f"{PREFIX}step"
            if (run.id, name) not in self._defined:
                self._defined.add((run.id, name))
                run.define_metric(axis, hidden=True)
                run.define_metric(name.replace("*", "_"), step_metric=axis, step_sync=False)
            figures |= {name.replace("*", "_"): value, axis: step}
        run.log(figures, commit=False)
        self._row, self._unfinished = _row_of(run), points


def _row_of(run: Any) -> tuple[str, int]:
    """In shared mode the server numbers the rows, and `step` raises. The process still counts its own."""
    shared = hasattr(run, "_local_step") and run.settings.mode == "shared"
    return run.id, run._local_step if shared else run.step
