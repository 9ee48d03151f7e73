"""The HTTP endpoint of a live run: wires the instruments, the cache, the routes and the server."""

from collections.abc import Callable

from gradlens_otel.config import Settings
from gradlens_otel.guard import Guard
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel_exporters.http.access import read_token, tls_context
from gradlens_otel_exporters.http.cache import BodyCache
from gradlens_otel_exporters.http.routes import Source, create_app
from gradlens_otel_exporters.http.scrapers import Scrapers
from gradlens_otel_exporters.http.server import BackgroundServer
from gradlens_otel_exporters.http.sockets import address_of, listen, on_loopback
from gradlens_otel_exporters.otel.prometheus import Exposition
from gradlens_otel_exporters.page.live import Live, Place
from gradlens_otel_exporters.page.routes import page_routes
from gradlens_otel_exporters.privacy import without_paths


class Endpoint:
    """Serves from construction until `close()`."""

    def __init__(
        self,
        settings: Settings,
        identity: Identity,
        snapshot: Callable[[], Snapshot],
        place: Place,
        guard: Guard,
    ) -> None:
        token, tls = read_token(settings), tls_context(settings)
        self.exposition = Exposition(identity, guard)
        self.cache = BodyCache()
        self._scrapers = Scrapers()
        listener = listen(settings.host, settings.port, identity.local_rank, guard)
        try:
            self.url = address_of(listener, "https" if tls else "http")
            self.bound_to: str = listener.getsockname()[0]
            # By the listener and not by the client, since a proxy beside the job makes everyone local.
            public = not token and not on_loopback(listener)
            shown = (lambda: without_paths(snapshot())) if public else snapshot
            page = page_routes(identity.run, Live(identity, snapshot, place, public), guard, live=True)
            source = Source(identity, shown, self.exposition, self.cache, self._scrapers, guard)
            self._server = BackgroundServer(create_app(source, page, token), listener, tls, guard)
        except BaseException:
            listener.close()
            raise

    def linger(self, seconds: float | None, ended: float) -> None:
        self._scrapers.wait_for_last_scrape(seconds, ended)

    def close(self) -> None:
        self._server.stop()
