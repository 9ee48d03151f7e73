"""Hands each sample to the detectors and the consumers. One thread at a time uses it."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from gradlens_otel.catalog import Metric
from gradlens_otel.collectors.step import Command, Step, Tagged
from gradlens_otel.guard import Health
from gradlens_otel.records import Sample, Series
from gradlens_otel.worker.consumer import Consumer
from gradlens_otel.worker.gradient import Gradient
from gradlens_otel.worker.live_detection import LiveDetection
from gradlens_otel.worker.sample_builder import SampleBuilder
from gradlens_otel.worker.series.system import System
from gradlens_otel.worker.storing.feeder import StoreFeeder

WAIT_FOR_PAST = 2.0  # seconds for which a resumed run's first steps wait for the stored baselines

Item = tuple[Step | Command, Gradient | None]


class Analysis:
    """It only computes. What must leave the process waits in `samples` and in `live_detection.changes`."""

    def __init__(
        self,
        live_detection: LiveDetection,
        feeder: StoreFeeder,
        system: System,
        others: Sequence[Consumer],
        health: Health,
    ) -> None:
        self.held: list[Item] = []
        self.samples: deque[Sample] = deque(maxlen=4096)
        self._live_detection, self._feeder, self._system = live_detection, feeder, system
        self._consumers = [*others, system, feeder, live_detection]
        self._builder = SampleBuilder(health)
        self._guard = health.guard("pipeline", background=True)

    def add(self, items: list[Item], at_once: bool = False) -> None:
        """The first logged step tells whether the run resumes. If it does, the past must be there first."""
        if not self._feeder.begun:
            items, self.held = self.held + items, []
            for place, (first, _) in enumerate(items):
                if isinstance(first, Step) and first.wall_time is not None:
                    self._take(items[:place])
                    items, overdue = items[place:], time.monotonic() - first.time > WAIT_FOR_PAST
                    if not (at_once or overdue or self._feeder.is_ready_for(first.number)):
                        self.held = items
                        return
                    self._guard(self._feeder.begin, first.number)
                    self._live_detection.follow_earlier_files()
                    break
        self._take(items)

    def tick(self, now: float) -> None:
        for consumer in self._consumers:
            try:
                consumer.tick(now)
            except Exception as error:
                # It must not keep the batches from the store, or they would pile up.
                self._guard.count(error)

    def series(self, now: float) -> dict[Metric, Series]:
        return {metric: one for consumer in self._consumers for metric, one in consumer.series(now).items()}

    def _take(self, items: list[Any]) -> None:
        for are_steps, some in groupby(items, key=lambda item: type(item[0]) is Step):
            if are_steps:
                if not self._guard(self._take_steps, list(some)):
                    for consumer in self._consumers:
                        consumer.forget()
                continue
            for command, _ in some:
                if isinstance(command, Tagged):
                    self._feeder.mark(command.tags)
                else:
                    self._live_detection.obey(command)

    def _take_steps(self, steps: list[tuple[Step, Gradient | None]]) -> bool:
        """An incident is noted once the consumers have the sample that opened it, and no later one."""
        samples = self._builder.read(steps)
        self._live_detection.take_looks([look for step, _ in steps for look in step.looks])
        self._system.stamp(samples)
        self.samples += samples
        self._live_detection.ask_for_sample(steps[-1][0], samples)
        while samples:
            count, changes = self._live_detection.observe(samples)
            judged, samples = samples[:count], samples[count:]
            try:
                for consumer in self._consumers:
                    consumer.add(judged)
            finally:
                self._live_detection.note(changes)
        return True
