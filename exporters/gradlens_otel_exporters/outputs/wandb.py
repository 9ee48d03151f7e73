"""Metrics and alerts, in the user's Weights & Biases run."""

import sys
from collections.abc import Sequence
from typing import Any

from gradlens_otel.records import Change
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.tracker import PREFIX, Point, Tracker, told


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
        return (run.id, run.step) != self._row

    def send(self, run: Any, points: dict[str, Point], changes: Sequence[Change]) -> None:
        if points:
            self._log(run, points)
        for change in changes:
            incident = change.incident
            level = (
                "INFO"
                if incident.resolved_step is not None
                else "ERROR"
                if incident.severity == "critical"
                else "WARN"
            )
            run.alert(f"{incident.kind} at step {incident.step}", told(change)[:4000], level, 0)

    def _log(self, run: Any, points: dict[str, Point]) -> None:
        figures: dict[str, float] = {}
        if (
            run.id,
            run.step,
        ) == self._row:  # the last figures go into a row that has some already, whose peaks must stay
            peaks = {name: one for name, one in self._unfinished.items() if name.endswith("_max")}
            points = points | {
                name: one for name, one in peaks.items() if one.value > points.get(name, one).value
            }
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
        self._row, self._unfinished = (run.id, run.step), points
