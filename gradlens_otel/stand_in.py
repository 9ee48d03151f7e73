"""Speaks through the usual outputs for a run that has no monitor: it has died, or has not begun."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradlens_otel import catalog
from gradlens_otel.catalog import Metric, State
from gradlens_otel.config import Settings
from gradlens_otel.guard import Health
from gradlens_otel.notes import Note
from gradlens_otel.records import NO_VERDICT, Change, Identity, Incident, Series, Snapshot, Update, Verdict
from gradlens_otel.worker.series import status
from gradlens_otel.worker.series.incidents import IncidentSeries
from gradlens_otel_exporters.exporters import Exporters


class StandIn:
    def __init__(self, note: Note, identity: Identity, step: int = 0, first_step: int = 0) -> None:
        self._note, self._identity = note, identity
        steps = {catalog.STEP: step, catalog.FIRST_STEP: first_step}
        self._steps: dict[Metric, Series] = {metric: {(): value} for metric, value in steps.items() if value}
        self._snapshot = Snapshot("running", {}, verdict=NO_VERDICT)
        self._incidents = IncidentSeries()
        self._exporters: Exporters | None = None

    def show(
        self, state: State, verdict: Verdict, redacted: dict[str, str], incidents: Sequence[Incident] = ()
    ) -> None:
        """`redacted` has the texts of the verdict and the incidents without their paths."""
        for incident in incidents:
            self._incidents.add(incident, time.monotonic(), None)
        self._snapshot = Snapshot(state, {}, tuple(incidents), verdict, redacted)

    def open(self, settings: Settings, connect: Callable[[], Any] = lambda: None) -> None:
        note = self._note
        place = (Path(note.file), note.attempt) if note.file and note.attempt else None
        awaited = (note.scrape_gap, note.has_page)
        self._exporters = Exporters(
            settings, self._identity, self.snapshot, Health(), lambda: place, connect, *awaited
        )

    def publish(self, change: Change) -> None:
        if self._exporters is not None:
            self._exporters.publish(Update((), [change]))

    def close(self) -> None:
        if self._exporters is not None:
            self._exporters.close()

    def snapshot(self) -> Snapshot:
        shown, (torch_version, training) = self._snapshot, self._note.info or ("", "supervised")
        who = (self._identity, torch_version, training)
        series = status.run_series(*who, shown.state, self._note.started, time.time())
        series |= status.verdict_series(shown.verdict) | self._incidents.series(time.monotonic())
        return replace(shown, series=series | self._steps)
