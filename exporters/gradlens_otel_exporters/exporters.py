"""The one door out of the process: starts the outputs that the settings ask for, and ends them."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gradlens_otel.catalog import STEP_DURATION, Histogram
from gradlens_otel.config import SettingError, Settings
from gradlens_otel.guard import Guard, Health
from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.records import Identity, Snapshot, Update

if TYPE_CHECKING:
    from gradlens_otel_exporters.outputs.endpoint import Endpoint
    from gradlens_otel_exporters.outputs.guest import Guest
    from gradlens_otel_exporters.outputs.textfile import Textfile
    from gradlens_otel_exporters.outputs.threads import Repeater
    from gradlens_otel_exporters.outputs.webhook import Webhook

CLOSE_SECONDS = 2.5  # for all outputs together, the linger aside


def otlp_wanted() -> bool:
    """An OTLP exporter has a default address, so there is one only if the environment asks for it."""
    if chosen := os.environ.get("OTEL_METRICS_EXPORTER", "").strip():
        return "otlp" in chosen.lower().replace(" ", "").split(",")
    return any(os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT") for signal in ("", "METRICS_"))


class Exporters:
    """Every output of one monitor. An output that is not asked for is not even imported.

    Raises `SettingError`, before anything has started, if the token's file or the certificate is unusable.
    """

    def __init__(
        self,
        settings: Settings,
        identity: Identity,
        snapshot: Callable[[], Snapshot],
        health: Health,
        place: Callable[[], tuple[Path, int] | None] = lambda: None,
    ) -> None:
        self.url: str | None = None
        self._settings, self._identity, self._snapshot, self._health = settings, identity, snapshot, health
        self._place = place
        self._pid: int | None = os.getpid()  # None once closed
        self._endpoint: Endpoint | None = None
        self._webhook: Webhook | None = None
        self._textfile: Textfile | None = None
        self._guest: Guest | None = None
        self._otlp: Repeater | None = None
        self._repeaters: list[Repeater] = []
        self._recorders: list[Callable[[Histogram, Sequence[float]], None]] = []
        for name, wanted, start in (
            ("server", settings.serve, self._start_endpoint),
            ("file_sd", settings.file_sd, self._start_announcement),
            ("textfile", settings.textfile, self._start_textfile),
            ("webhook", settings.webhook, self._start_webhook),
            ("otlp", otlp_wanted(), self._start_otlp),
            ("meter_provider", settings.meter_provider is not None, self._start_guest),
        ):
            if wanted:
                self._start(self._guard(name), start)

    def publish(self, update: Update) -> None:
        """Never blocks."""
        if os.getpid() != self._pid:
            return
        if durations := [one.step_seconds for one in update.samples if one.step_seconds is not None]:
            for record in self._recorders:
                self._guard("histograms")(record, STEP_DURATION, durations)
        if update.changes:
            self._refresh()
        for change in update.changes if self._webhook else ():
            assert self._webhook is not None
            self._webhook.announce(change.incident, change.verdict)

    def close(self) -> None:
        """Deliver the final state, within bounds, and stop. Does nothing in a forked child."""
        if os.getpid() != self._pid:
            return
        self._pid = None
        ended = time.monotonic()
        if self._otlp:  # before the linger, during which a job that is being cancelled may be killed
            self._otlp.end()
        self._refresh()
        try:
            if self._webhook:
                self._guard("webhook")(self._webhook.announce_end, self._snapshot())
            for name, output in (("server", self._endpoint), ("textfile", self._textfile)):
                if output:
                    self._guard(name)(output.linger, self._settings.linger, ended)
        finally:  # a second Ctrl-C ends the wait, and must still free the port
            self._stop()

    def _refresh(self) -> None:
        if self._endpoint:
            self._endpoint.cache.expire()
        for repeater in self._repeaters:
            repeater.wake()

    def _stop(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        threads: list[Repeater | Webhook] = [*self._repeaters, *filter(None, [self._webhook])]
        for thread in threads:
            thread.end()
        if self._guest:
            self._guard("meter_provider")(self._guest.close)
        if self._endpoint:
            self._guard("server")(self._endpoint.close)
        for thread in threads:
            thread.wait(deadline)

    def _guard(self, name: str) -> Guard:
        return self._health.guard(name, background=True)

    def _start(self, guard: Guard, start: Callable[[Guard], None]) -> None:
        try:
            start(guard)
        except SettingError:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            guard.errors += 1
            cause = f"{type(error).__name__}: {error}"
            guard.unavailable(
                "errors", f"the {guard.name} output did not start, and training goes on: {cause}"
            )

    def _start_endpoint(self, guard: Guard) -> None:
        from gradlens_otel_exporters.outputs.endpoint import Endpoint

        self._endpoint = Endpoint(self._settings, self._identity, self._snapshot, self._place, guard)
        self._recorders.append(self._endpoint.exposition.record)
        self.url = self._endpoint.url

    def _start_announcement(self, guard: Guard) -> None:
        from gradlens_otel_exporters.outputs.discovery import Announcement

        if (endpoint := self._endpoint) is None:
            raise LookupError("there is no endpoint to announce")
        folder = str(self._settings.file_sd)
        announcement = Announcement(folder, endpoint.url, endpoint.bound_to, self._identity, guard)
        self._repeaters.append(announcement.repeater)

    def _start_textfile(self, guard: Guard) -> None:
        from gradlens_otel_exporters.outputs.textfile import Textfile

        self._textfile = Textfile(str(self._settings.textfile), self._identity, self._snapshot, guard)
        self._recorders.append(self._textfile.record)
        self._repeaters.append(self._textfile.repeater)

    def _start_webhook(self, guard: Guard) -> None:
        from gradlens_otel_exporters.outputs.webhook import Webhook

        self._webhook = Webhook(str(self._settings.webhook), self._identity, guard)

    def _start_otlp(self, guard: Guard) -> None:
        from gradlens_otel_exporters.outputs.otlp import Otlp

        otlp = Otlp(self._identity, self._snapshot, guard)
        self._otlp = otlp.repeater
        self._recorders.append(otlp.record)
        self._repeaters.append(otlp.repeater)

    def _start_guest(self, guard: Guard) -> None:
        from gradlens_otel_exporters.outputs.guest import Guest

        self._guest = Guest(self._settings.meter_provider, self._identity, self._snapshot, guard)
        self._recorders.append(self._guest.record)
