"""The HTTP endpoint of a live run: wires the instruments, the cache, the routes and the server."""

import time
from collections.abc import Callable

from gradlens_otel.config import Settings
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel_exporters.cache import BodyCache
from gradlens_otel_exporters.prometheus import Exposition
from gradlens_otel_exporters.routes import Source, create_app
from gradlens_otel_exporters.scrapers import Scrapers
from gradlens_otel_exporters.server import BackgroundServer
from gradlens_otel_exporters.sockets import address_of, listen


class Endpoint:
    """Serves from construction until `close()`."""

    def __init__(
        self, settings: Settings, identity: Identity, snapshot: Callable[[], Snapshot], guard: Guard
    ) -> None:
        self.exposition = Exposition(identity, guard)
        self.cache = BodyCache()
        self._scrapers = Scrapers()
        self._linger = settings.linger
        source = Source(identity, snapshot, self.exposition, self.cache, self._scrapers, guard)
        app = create_app(source, settings.token)
        listener = listen(settings.host, settings.port, identity.local_rank, guard)
        try:
            self.url = address_of(listener)
            self._server = BackgroundServer(app, listener, guard)
        except BaseException:
            listener.close()
            raise

    def close(self) -> None:
        try:
            ended = time.monotonic()
            self.cache.expire()
            self._scrapers.wait_for_last_scrape(self._linger, ended)
        finally:  # a second Ctrl-C ends the wait, and must still free the port
            self._server.stop()
