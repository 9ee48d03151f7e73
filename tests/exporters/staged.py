"""Real exporters over snapshots that a test writes, so that any state can be shown without training."""

import time
from dataclasses import replace

from gradlens_otel import catalog
from gradlens_otel.config import load_settings
from gradlens_otel.diagnosis.verdict import RankStatus, verdict_of
from gradlens_otel.guard import Health
from gradlens_otel.records import Change, Identity, Incident, Sample, Snapshot, Update
from gradlens_otel_exporters.exporters import Exporters
from gradlens_otel_exporters.outputs.base import Context

EXPLOSION = Incident("exploding_gradients", "critical", 40, 42, "It is <340x> usual.", "blocks.7", number=1)
STALL = Incident("stall", "critical", 9, 9, "No progress, in phase data, at my train.py:41 in <module>.")
REDACTED = {EXPLOSION.message: EXPLOSION.message, STALL.message: "No progress, in phase data."}


def every_metric():
    observed = (metric for metric in catalog.METRICS if not isinstance(metric, catalog.Histogram))
    return {metric: {tuple(f"a_{label}" for label in metric.labels): 0.5} for metric in observed}


def context(snapshot=None, **settings):
    """For one output by itself."""
    health, identity = Health(), Identity("a", "host")
    return Context(
        load_settings(settings), identity, lambda: snapshot, lambda: None, health, health.guard("output"), {}
    )


class StagedRun:
    def __init__(self, run="staged", rank=0, series=None, world=0, connect=lambda: None, **settings):
        self.health = Health()
        self.snapshot = Snapshot("running", series or {catalog.STEP: {(): 7}})
        self._enter("running")
        self.show({catalog.RUN_START: {(): time.time()}, catalog.HEARTBEAT: {(): time.time() + 0.001}})
        identity = Identity(run, "localhost", rank, rank, world or rank + 1)
        settings = load_settings({"port": 0, "linger": 0} | settings)
        self.exporters = Exporters(settings, identity, lambda: self.snapshot, self.health, connect=connect)
        self.url = self.exporters.url

    def show(self, series):
        self.snapshot = replace(self.snapshot, series={**self.snapshot.series, **series})

    def open(self, incident):
        self.snapshot = replace(self.snapshot, incidents=(incident,), redacted=REDACTED)
        self.show(
            {
                catalog.INCIDENT_ACTIVE: {(incident.kind, incident.severity): 1},
                catalog.INCIDENT_INFO: {(incident.kind, incident.layer or "", incident.message): 1},
                catalog.INCIDENT_ONSET: {(incident.kind,): incident.step},
            }
        )
        self.exporters.publish(
            Update([], [Change(incident, True, verdict_of(RankStatus("running", 50), [incident]))])
        )

    def took(self, seconds):
        self.exporters.publish(Update([Sample(7, step_seconds=one) for one in seconds], []))

    def close(self, state="finished"):
        self._enter(state)
        self.exporters.close()

    def _enter(self, state):
        self.snapshot = replace(self.snapshot, state=state)
        self.show({catalog.RUN_STATE: {(one,): int(one == state) for one in catalog.STATES}})
