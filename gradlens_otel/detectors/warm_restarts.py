"""Hindsight for a log with no learning rate, in which a warm restart looks like a divergence until it is over."""

from array import array
from dataclasses import replace

import numpy as np

from gradlens_otel.detectors.baselines.series import ARMED_AFTER
from gradlens_otel.records import Incident, Sample

_LEAST_HIGH = 25  # rows in the upper half of the rise. A spike halves within a few; a schedule takes its time


class WarmRestarts:
    def __init__(self) -> None:
        self._steps, self._losses = array("d"), array("d")
        self._has_rate = False

    def add(self, sample: Sample) -> None:
        self._has_rate |= sample.learning_rate is not None
        if sample.loss is not None and not self._has_rate:
            self._steps.append(sample.step)
            self._losses.append(sample.loss)

    def review(self, incident: Incident) -> Incident:
        """A warning in place of a page, if the loss stayed below its start and came back as a schedule brings it."""
        ended = incident.resolved_step
        paged = (incident.kind, incident.severity) == ("loss_divergence", "critical")
        if self._has_rate or ended is None or not paged:
            return incident
        steps, losses = np.asarray(self._steps), np.asarray(self._losses)
        before, during = losses[steps < incident.step], losses[(steps >= incident.step) & (steps <= ended)]
        enough = len(before) >= ARMED_AFTER and len(during) >= _LEAST_HIGH
        if not (enough and during.max() < before[:ARMED_AFTER].max()):
            return incident
        if (during > (during.max() + np.median(during[-ARMED_AFTER:])) / 2).sum() < _LEAST_HIGH:
            return incident
        excuse = "It came back slowly, as after a warm restart; the log has no learning rate."
        return replace(incident, severity="warning", message=f"{incident.message} {excuse}")
