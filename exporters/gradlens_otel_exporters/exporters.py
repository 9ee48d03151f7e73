"""The one door out of the process: starts the outputs that the settings ask for, and ends them."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gradlens_otel.catalog import Histogram
from gradlens_otel.config import Settings
from gradlens_otel.guard import Health
from gradlens_otel.records import Identity, Incident, Snapshot

if TYPE_CHECKING:
    from gradlens_otel_exporters.endpoint import Endpoint
    from gradlens_otel_exporters.webhook import Webhook


class Exporters:
    """Every output of one monitor. An output that is not asked for is not even imported."""

    def __init__(
        self, settings: Settings, identity: Identity, snapshot: Callable[[], Snapshot], health: Health
    ) -> None:
        self.url: str | None = None
        self._pid = os.getpid()
        self._health = health
        self._endpoint: Endpoint | None = None
        self._webhook: Webhook | None = None
        if settings.serve:
            self._serve(settings, identity, snapshot)
        if settings.webhook:
            from gradlens_otel_exporters import webhook

            guard = health.guard("webhook", background=True)
            self._webhook = webhook.Webhook(settings.webhook, identity, guard)

    def record(self, metric: Histogram, values: Sequence[float]) -> None:
        """Add values to a histogram, the one kind of instrument that cannot be read from a snapshot."""
        if (endpoint := self._endpoint) and os.getpid() == self._pid:
            self._health.guard("histograms", background=True)(endpoint.exposition.record, metric, values)

    def announce(self, incident: Incident) -> None:
        """Tell that an incident opened, escalated or resolved. Never blocks."""
        if os.getpid() != self._pid:
            return
        if endpoint := self._endpoint:
            endpoint.cache.expire()
        if webhook := self._webhook:
            webhook.announce(incident)

    def close(self) -> None:
        """Deliver the final state, within bounds, and stop. Does nothing in a forked child."""
        if os.getpid() != self._pid:
            return
        endpoint, self._endpoint = self._endpoint, None
        webhook, self._webhook = self._webhook, None
        try:
            if endpoint:
                self._health.guard("server", background=True)(endpoint.close)
        finally:
            if webhook:
                webhook.close()

    def _serve(self, settings: Settings, identity: Identity, snapshot: Callable[[], Snapshot]) -> None:
        guard = self._health.guard("server", background=True)
        try:
            from gradlens_otel_exporters import endpoint

            self._endpoint = endpoint.Endpoint(settings, identity, snapshot, guard)
        except Exception as error:
            guard.errors += 1
            guard.unavailable(
                "errors", f"there is no endpoint, and training goes on: {type(error).__name__}: {error}"
            )
        else:
            self.url = self._endpoint.url
