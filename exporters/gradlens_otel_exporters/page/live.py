"""The run that this process is training, as the page sees it."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response

from gradlens_otel.guard import Guard
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.history.store.life import is_silent
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.records import Identity, Snapshot
from gradlens_otel_exporters.encoding import to_json
from gradlens_otel_exporters.page.document import whole_run
from gradlens_otel_exporters.page.routes import Errands, Route, page_routes
from gradlens_otel_exporters.page.summary import Json, without_store
from gradlens_otel_exporters.page.views import VIEWS, Query, attempt_in
from gradlens_otel_exporters.page.visitors import Visitors
from gradlens_otel_exporters.privacy import page_without_paths, without_paths

Place = Callable[[], tuple[Path, int] | None]  # the store's file and the attempt in it, if all is well there

_LAST_WRITE_SECONDS = 2.0  # in which the store's thread writes a run's end


class Live:
    def __init__(
        self, identity: Identity, snapshot: Callable[[], Snapshot], place: Place, public: bool, guard: Guard
    ) -> None:
        self._identity, self._snapshot, self._place, self._public = identity, snapshot, place, public
        self.visitors, self._errands = Visitors(), Errands(guard, live=True)

    def routes(self) -> dict[str, Route]:
        own = {"/api/v1/page/contact": self._contact, "/api/v1/page/whole": self._whole}
        return page_routes(self._identity.run, self, self._errands) | own

    def end(self) -> None:
        self._errands.rationed = False  # there is no training left to spare
        self.visitors.end()

    def names(self) -> list[Json]:
        return [{"name": self._identity.run}]

    def answer(self, view: str, query: Query) -> object:
        reader = self._reader(attempt_in(query))
        if reader is not None and (view != "summary" or attempt_in(query) or not _is_behind(reader.attempt)):
            return self._shown(VIEWS[view](reader, query))
        if view != "summary":
            raise LookupError("This run is not being stored.")
        return without_store(self._identity.run, self._status())

    async def _contact(self, request: Request) -> Response:
        news, status = await self.visitors.hold(request), self._status()
        content: Json = {"run": self._identity.run, "state": status.state, "verdict": asdict(status.verdict)}
        content |= {"ended": self.visitors.ended, "news": news}
        return Response(to_json(content), media_type="application/json")

    async def _whole(self, request: Request) -> Response:
        """All that a report holds, with which the page goes on when this process is gone."""
        if not self.visitors.ended:
            return Response("The run has not ended.\n", 409, media_type="text/plain")
        response = await self._errands(lambda: to_json(self._last_word()), "application/json")
        response.background = BackgroundTask(self._told, request)
        return response

    async def _told(self, request: Request) -> None:
        self.visitors.told(request)

    def _last_word(self) -> object:
        deadline = time.monotonic() + _LAST_WRITE_SECONDS
        while (reader := self._reader()) is not None and time.monotonic() < deadline:
            if reader.attempt.state not in ("running", "lost"):
                return self._shown(whole_run(reader))
            time.sleep(0.02)
        return {"summary": without_store(self._identity.run, self._status()), "attempts": []}

    def _reader(self, attempt: int | None = None) -> Reader | None:
        return None if (place := self._place()) is None else Reader(place[0], attempt or place[1])

    def _status(self) -> Snapshot:
        return without_paths(self._snapshot()) if self._public else self._snapshot()

    def _shown(self, content: Json) -> object:
        return page_without_paths(content) if self._public else content


def _is_behind(attempt: Attempt) -> bool:
    """The disk is, since this very process is the writer."""
    return attempt.state == "lost" or (attempt.state == "running" and is_silent(attempt))
