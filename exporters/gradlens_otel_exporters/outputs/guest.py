"""Reports on the user's own meter provider, which stays theirs to flush and shut down."""

import math
import os
import time
import weakref
from functools import partial

from opentelemetry.metrics import MeterProvider, Observation

from gradlens_otel.catalog import METRICS, Metric
from gradlens_otel.records import Update
from gradlens_otel_exporters.otel.instruments import Instruments, Points, recorder
from gradlens_otel_exporters.outputs.base import Context, Output
from gradlens_otel_exporters.outputs.randomness import own_random

FINAL_STATE_SECONDS = 150.0  # two collections by a reader at OpenTelemetry's default interval, and some


class _SharedInstruments:
    """The instruments of one provider. It ignores a second registration, so all monitors share the first."""

    def __init__(self, provider: MeterProvider) -> None:
        self._outputs: dict[tuple[str, int], UserProviderOutput] = {}
        self.instruments = Instruments(provider, METRICS, self._observe)

    def join(self, who: tuple[str, int], output: "UserProviderOutput") -> None:
        self._outputs = {key: one for key, one in self._outputs.items() if one.is_present()} | {who: output}

    def _observe(self, metric: Metric) -> list[Observation]:
        return [one for output in self._outputs.values() for one in output.observe(metric)]


_shared: weakref.WeakKeyDictionary[MeterProvider, _SharedInstruments] = weakref.WeakKeyDictionary()


class UserProviderOutput(Output):
    """One monitor's place on a provider."""

    def __init__(self, context: Context) -> None:
        provider, identity = context.settings.meter_provider, context.identity
        self._snapshot, self._guard = context.snapshot, context.guard
        self._points = Points(identity, context.guard)
        self._pid = os.getpid()
        self._until = math.inf
        if provider not in _shared:
            _shared[provider] = _SharedInstruments(provider)
        _shared[provider].join((identity.run, identity.rank), self)
        self._record = recorder(context, partial(_shared[provider].instruments.record, self._points))

    def publish(self, update: Update) -> None:
        with own_random():  # a provider may sample exemplars
            self._record(update)

    def observe(self, metric: Metric) -> list[Observation]:
        if not self.is_present():
            return []
        observed = self._guard(lambda: self._points.observe(metric, self._snapshot().series.get(metric, {})))
        return observed or []

    def close(self, deadline: float) -> None:
        """Leave the final state for the provider's next collection, and let go of the monitor."""
        self._until = time.monotonic() + FINAL_STATE_SECONDS
        final = self._snapshot()
        self._snapshot = lambda: final

    def is_present(self) -> bool:
        # The user's periodic reader starts again in a forked worker, where it would push frozen copies.
        return os.getpid() == self._pid and time.monotonic() < self._until
