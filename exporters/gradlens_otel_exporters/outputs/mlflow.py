"""Metrics and tags, in the MLflow run that is active on the training thread."""

import re
import sys
import threading
import time
from typing import Any

from gradlens_otel.records import Change, Update
from gradlens_otel_exporters.outputs.base import Context
from gradlens_otel_exporters.outputs.tracker import Point, Tracker, told

_REFUSED = re.compile(r"[^\w. /-]|(?<=/)\.+(?=/|$)|/(?=/|$)")  # in a name, by MLflow
_LONGEST_NAME = 250


class MLflow(Tracker):
    """It uses the client, since `mlflow.log_metric` on another thread would start a run of its own."""

    how_to_start = "no run was active on the thread that called watch(). Call mlflow.start_run() first"

    def __init__(self, context: Context) -> None:
        self._training_thread = threading.get_ident()
        self._run_id: str | None = None  # it is kept once the run has ended, which takes figures all the same
        self._look()
        super().__init__(context)

    def publish(self, update: Update) -> None:
        self._look()
        super().publish(update)

    def find(self) -> Any:
        return self._run_id

    def send(self, run: Any, points: dict[str, Point]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [
            Metric(_REFUSED.sub("_", name)[:_LONGEST_NAME], value, now, step)
            for name, (step, value) in points.items()
        ]
        MlflowClient().log_batch(run, metrics, synchronous=True)

    def tell(self, run: Any, change: Change) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import RunTag

        name = f"gradlens.incident.{change.incident.number}.{change.incident.kind}"
        MlflowClient().log_batch(run, tags=[RunTag(name, told(change)[:4000])], synchronous=True)

    def _look(self) -> None:
        stacks: Any = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_run_stack", None)
        if hasattr(stacks, "get_all_thread_values"):  # before 2.18, all threads share one list
            stacks = stacks.get_all_thread_values().get(self._training_thread)
        for run in (stacks or [])[-1:]:
            self._run_id = run.info.run_id
