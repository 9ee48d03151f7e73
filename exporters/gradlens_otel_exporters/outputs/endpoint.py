"""The HTTP endpoint of a live run: wires the instruments, the cache, the routes and the server."""

import logging
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

from gradlens_otel.records import Update
from gradlens_otel_exporters.http.access import read_token, tls_context
from gradlens_otel_exporters.http.cache import BodyCache
from gradlens_otel_exporters.http.limits import PacedSelector
from gradlens_otel_exporters.http.routes import Source, create_app
from gradlens_otel_exporters.http.scrapers import Scrapers
from gradlens_otel_exporters.http.server import BackgroundServer
from gradlens_otel_exporters.http.sockets import address_of, listen, on_loopback
from gradlens_otel_exporters.otel.prometheus import Exposition
from gradlens_otel_exporters.outputs.base import Context, Output
from gradlens_otel_exporters.outputs.local_targets import announce
from gradlens_otel_exporters.page.live import Live
from gradlens_otel_exporters.privacy import without_paths


class Endpoint(Output):
    def __init__(self, context: Context) -> None:
        settings, identity = context.settings, context.identity
        snapshot, guard = context.snapshot, context.guard
        token, tls = read_token(settings), tls_context(settings)
        self._exposition, self._scrapers = Exposition(context), Scrapers(context.health)
        self._paced = paced = PacedSelector()
        self._page_awaited = context.page_awaited
        self._caches = own_cache, others_cache = BodyCache(paced.is_overspent), BodyCache(paced.is_overspent)
        self._linger, self._looping, self._awaited = settings.linger, False, context.awaited
        self.scrape_gap = self._scrapers.longest_gap
        listener = listen(settings.host, settings.port, identity.local_rank, guard)
        try:
            self.url = address_of(listener, "https" if tls else "http")
            self.bound_to: str = listener.getsockname()[0]
            # By the listener and not by the client, since a proxy beside the job makes everyone local.
            public = not token and not on_loopback(listener)
            shown = (lambda: without_paths(snapshot())) if public else snapshot
            self._live = Live(identity, snapshot, context.place, public, guard)
            self.has_page = self._live.visitors.any_open
            source = Source(identity, shown, self._exposition, own_cache, self._scrapers, guard)
            others = replace(
                source, snapshot=lambda: without_paths(snapshot(), exception_text=False), cache=others_cache
            )
            app = create_app(source, self._live.routes(), token, None if token or public else others)
            self._server = BackgroundServer(app, listener, tls, guard, paced)
        except BaseException:
            listener.close()
            raise
        self._announced: Path | None = None
        try:
            self._announced = announce(self.url, ip_address(self.bound_to).is_unspecified)
        except OSError as error:
            local = ip_address(self.bound_to).is_loopback and not settings.file_sd
            message = f"`gradlens-otel oncall` will not find {self.url}: {error}"
            guard.status.say_once("announce", message, logging.WARNING if local else logging.INFO)

    def publish(self, update: Update) -> None:
        self._exposition.publish(update)
        if update.changes:
            self._expire()
            for incident in (change.incident for change in update.changes):
                if incident.kind == "crash_loop":
                    self._looping = incident.resolved_step is None

    def end(self) -> None:
        self._expire()
        if self.has_page():
            self._paced.released.set()
        self._live.end()

    def linger(self, ended: float) -> None:
        self._live.visitors.wait(ended, self._linger, self._page_awaited)
        if self._awaited:
            self._scrapers.wait_for_first_scrape(
                self._awaited if self._linger is None else self._linger, ended
            )
        elif self._looping:
            self._scrapers.wait_for_first_scrape(self._linger, ended)
        self._scrapers.wait_for_last_scrape(self._linger, ended)

    def close(self, deadline: float) -> None:
        if self._announced is not None:
            with suppress(OSError):
                self._announced.unlink()
        self._server.stop(deadline)

    def _expire(self) -> None:
        for cache in self._caches:
            cache.expire()
