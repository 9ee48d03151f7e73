"""Reports on the user's own meter provider, which stays theirs to flush and shut down."""

import math
import os
import time
import weakref
from collections.abc import Callable, Sequence

from opentelemetry.metrics import MeterProvider, Observation

from gradlens_otel.catalog import METRICS, Histogram, Metric
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel_exporters.otel.instruments import Instruments, Points

FINAL_STATE_SECONDS = 150.0  # two turns of a reader at OpenTelemetry's default interval, and some


class _Host:
    """The instruments of one provider. It ignores a second registration, so all monitors share the first."""

    def __init__(self, provider: MeterProvider) -> None:
        self.guests: dict[tuple[str, int], Guest] = {}
        self.instruments = Instruments(provider, METRICS, self._observe)

    def _observe(self, metric: Metric) -> list[Observation]:
        return [one for guest in list(self.guests.values()) for one in guest.observe(metric)]


_hosts: weakref.WeakKeyDictionary[MeterProvider, _Host] = weakref.WeakKeyDictionary()


class Guest:
    """One monitor's place on a provider."""

    def __init__(
        self, provider: MeterProvider, identity: Identity, snapshot: Callable[[], Snapshot], guard: Guard
    ) -> None:
        self._snapshot = snapshot
        self._points = Points(identity, guard)
        self._guard = guard
        self._pid = os.getpid()
        self._until = math.inf
        if provider not in _hosts:
            _hosts[provider] = _Host(provider)
        self._host = _hosts[provider]
        staying = {key: guest for key, guest in self._host.guests.items() if guest._present()}
        self._host.guests = staying | {(identity.run, identity.rank): self}

    def record(self, metric: Histogram, values: Sequence[float]) -> None:
        self._host.instruments.record(metric, values, self._points)

    def observe(self, metric: Metric) -> list[Observation]:
        if not self._present():
            return []
        return (
            self._guard(lambda: self._points.observe(metric, self._snapshot().series.get(metric, {}))) or []
        )

    def close(self) -> None:
        """Leave the final state for the provider's next collection, and let go of the monitor."""
        self._until = time.monotonic() + FINAL_STATE_SECONDS
        final = self._snapshot()
        self._snapshot = lambda: final

    def _present(self) -> bool:
        # The user's periodic reader starts again in a forked worker, where it would push frozen copies.
        return os.getpid() == self._pid and time.monotonic() < self._until
