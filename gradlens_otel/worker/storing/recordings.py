"""The flight recorder: the latest steps in full, and a copy of those around each incident."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gradlens_otel.catalog import FIELDS, LAYER_GRADIENT_NORM
from gradlens_otel.detectors.evidence import RATE_JUMP
from gradlens_otel.history.store.batch import Recording
from gradlens_otel.history.store.samples import table_of
from gradlens_otel.history.store.schema import STEPS
from gradlens_otel.history.store.tables import StepTable, stacked
from gradlens_otel.records import Incident, Sample, Setup

BEFORE, AFTER = 200, 50  # steps before the onset, and after the detection
_RING = 1300  # a plateau, the slowest to be found, takes 1,000 steps
_KEPT_BYTES = 32 << 20  # of recordings in memory, for explain()


@dataclass
class _Open:
    samples: list[Sample]
    left: int = AFTER
    saved: int = 0  # how many of the samples the store has


class Recordings:
    def __init__(self) -> None:
        self.facts: dict[int, dict[str, Any]] = {}  # by the incident's number
        self._ring: deque[Sample] = deque(maxlen=_RING)
        self._open: dict[int, _Open] = {}
        self._done: dict[int, Recording] = {}
        self._unsaved: set[int] = set()
        self._setup: Setup | None = None

    def add(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if self._open:
                self._extend(sample)
            self._ring.append(sample)
            self._setup = sample.setup or self._setup

    def begin(self, incident: Incident, own_loss: bool | None) -> None:
        """Call after the sample that opened the incident, or made it graver, was added."""
        earlier: list[Sample] = []
        since: list[Sample] = []
        step: float = math.inf
        for sample in reversed(self._ring):
            if sample.step > step and not earlier:  # beyond a rollback, the same numbers are other steps
                break
            step = sample.step
            (since if step >= incident.step and not earlier else earlier).append(sample)
        since.reverse()
        before = [one for one in earlier if one.step >= incident.step - BEFORE]
        before = before if len(before) >= BEFORE else earlier[:BEFORE]
        self._open[incident.number] = _Open([*reversed(before), *since])
        self._done.pop(incident.number, None)
        origin = next((sample.origin for sample in since if sample.origin), None)
        self.facts.setdefault(incident.number, {}).update(
            origin=origin and list(origin),
            sound_weights=any(sample.sound_weights for sample in since[:1]),
            own_loss=own_loss,
            gradients_kept=bool(since) and since[-1].gradients_kept,
            without_gradient=list(since[-1].without_gradient) if since else [],
        )
        groups = _of_groups(self._open[incident.number].samples)
        self.facts[incident.number] |= groups | _of_layer(incident.layer, since, self._setup)
        if len(self.facts) > 1000:
            del self.facts[min(self.facts)]

    def get(self, number: int) -> Recording:
        return _tables(self._open[number].samples) if number in self._open else self._done.get(number, {})

    def latest(self) -> StepTable:
        return table_of(list(self._ring)[-AFTER:])

    def take_changed(self) -> dict[int, Recording]:
        """A recording is stored as it grows, since the process may not live to complete it."""
        changed = {number: self._done[number] for number in self._unsaved if number in self._done}
        self._unsaved.clear()
        for number, one in self._open.items():
            if one.saved < len(one.samples):
                one.saved, changed[number] = len(one.samples), _tables(one.samples)
        return changed

    def _extend(self, sample: Sample) -> None:
        is_new_step = not self._ring or self._ring[-1].step != sample.step
        for number, one in list(self._open.items()):
            one.left -= is_new_step
            if one.left >= 0 and len(one.samples) < 2 * _RING:
                one.samples.append(sample)
                continue
            self._done[number] = _tables(self._open.pop(number).samples)
            self._unsaved.add(number)
            while len(self._done) > 1 and (len(self._done) > 200 or self._bytes() > _KEPT_BYTES):
                oldest = next(iter(self._done))
                del self._done[oldest]
                self._unsaved.discard(oldest)

    def _bytes(self) -> int:
        return sum(table.values.nbytes for recording in self._done.values() for table in recording.values())


def _of_layer(layer: str | None, samples: list[Sample], setup: Setup | None) -> dict[str, Any]:
    if layer is None or setup is None:
        return {}
    held = any(one.updated and layer not in one.unapplied for one in samples[-10:])
    return {"in_optimizer": held, "half_precision": setup.half_precision.get(layer)}


def _of_groups(samples: list[Sample]) -> dict[str, Any]:
    """The steps' table has only the largest of the groups' learning rates."""
    rated = [one for one in samples if len(one.learning_rates) > 1]
    jumps = [
        [now.step, before, after, group]
        for last, now in pairwise(rated)
        if len(last.learning_rates) == len(now.learning_rates)
        for group, (before, after) in enumerate(zip(last.learning_rates, now.learning_rates, strict=True))
        if after > RATE_JUMP * before > 0
    ]
    return {"group_jumps": jumps[-20:], "group_at_rest": 0 in rated[-1].learning_rates} if rated else {}


def _tables(samples: list[Sample]) -> Recording:
    tables = {STEPS: table_of(samples)}
    for series in (field.series for field in FIELDS.values() if field.recorded):
        tables[series] = stacked((one.step, one.layers[series]) for one in samples if series in one.layers)
    gradients = ((one.step, one.gradients) for one in samples if one.gradients)
    tables[LAYER_GRADIENT_NORM.series] = stacked(gradients)
    return {series: table for series, table in tables.items() if table.values.size}
