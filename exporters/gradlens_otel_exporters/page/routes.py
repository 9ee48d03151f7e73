"""The page's routes, for a live run and for a directory of stored ones."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Protocol

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from gradlens_otel.diagnosis.listing import Listing
from gradlens_otel.guard import Guard
from gradlens_otel.history.store.reader import Reader, locate, rank_files
from gradlens_otel.history.store.schema import StoreError
from gradlens_otel_exporters.encoding import to_json
from gradlens_otel_exporters.http.budget import Budget
from gradlens_otel_exporters.page.document import chart_library, served
from gradlens_otel_exporters.page.summary import Json
from gradlens_otel_exporters.page.views import VIEWS, Query, attempt_in, parting

Route = Callable[[Request], Awaitable[Response]]

CPU_SHARE = 0.03  # of one core, in a live run
BURST_SECONDS = 2.0  # of CPU time that may be spent ahead of that share
READ_SECONDS = 10.0
_LONGEST_WAIT = 3.0


class Shelf(Protocol):
    """The runs that a page can show. Both calls may block on the disk."""

    def names(self) -> list[Json]: ...
    def answer(self, view: str, query: Query) -> object: ...


class Directory:
    """A directory of runs, or one run's folder. A request can name only what is listed in it."""

    def __init__(self, path: Path) -> None:
        self._listing = Listing(path)

    def names(self) -> list[Json]:
        return self._listing.rows()

    def answer(self, view: str, query: Query) -> object:
        reader = self._reader(query.get("run", ""), attempt_in(query))
        if view == "parting":
            return parting(reader, self._reader(query.get("other", "")))
        return VIEWS[view](reader, query)

    def _reader(self, name: str, attempt: int | None = None) -> Reader:
        folder = self._listing.folders().get(name)
        if folder is None or not folder.is_dir() or not rank_files(folder):
            raise LookupError("There is no such run.")
        return Reader(locate(folder), attempt)


class Errands:
    """Does one read at a time, on a thread of its own, so that a hung disk never silences /metrics."""

    def __init__(self, guard: Guard, live: bool) -> None:
        self._guard, self.live, self.rationed = guard, live, live
        self._one_at_a_time = asyncio.Lock()
        self._thread: threading.Thread | None = None
        self._budget = Budget(CPU_SHARE, BURST_SECONDS)

    async def __call__(self, work: Callable[[], bytes], media_type: str, cache: str = "no-store") -> Response:
        async with self._one_at_a_time:
            wait = self._budget.wait()
            if self.rationed and wait > _LONGEST_WAIT:
                return PlainTextResponse("The page is resting, to leave the time to training.\n", 429)
            if self._thread is not None:
                return PlainTextResponse("The disk does not answer.\n", 503)
            await asyncio.sleep(wait if self.rationed else 0)
            done: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
            errand = (work, media_type, cache, done)
            self._thread = threading.Thread(target=self._do, args=errand, name="gradlens-page", daemon=True)
            self._thread.start()
            await asyncio.wait([done], timeout=READ_SECONDS if self.live else None)
            return done.result() if done.done() else PlainTextResponse("The disk does not answer.\n", 503)

    def _do(
        self, work: Callable[[], bytes], media_type: str, cache: str, done: "asyncio.Future[Response]"
    ) -> None:
        try:
            response = Response(work(), media_type=media_type, headers={"Cache-Control": cache})
        except (StoreError, OSError) as error:
            # A live endpoint may be open to anyone, and the message holds a path.
            response = _refusal(503, "The run store cannot be read." if self.live else error)
        except LookupError as error:
            response = _refusal(404, error)
        except ValueError as error:
            response = _refusal(400, error)
        except Exception as error:
            self._guard.count(error)
            response = _refusal(500, "The page failed.")
        spent = time.thread_time()
        self._guard.seconds += spent
        self._budget.spend(spent)
        self._thread = None
        with contextlib.suppress(RuntimeError):  # the server has stopped
            done.get_loop().call_soon_threadsafe(done.set_result, response)


def page_routes(title: str, shelf: Shelf, errands: Errands) -> dict[str, Route]:
    page = served(title, live := errands.live).encode()

    async def index(request: Request) -> Response:
        return Response(page, media_type="text/html")

    async def library(request: Request) -> Response:
        return await errands(chart_library, "text/javascript", "max-age=3600")

    async def runs(request: Request) -> Response:
        return await errands(lambda: to_json(shelf.names()), "application/json")

    def view(name: str) -> Route:
        async def answer(request: Request) -> Response:
            query = dict(request.query_params)
            return await errands(lambda: to_json(shelf.answer(name, query)), "application/json")

        return answer

    routes: dict[str, Route] = {"/": index, "/plotly.js": library, "/api/v1/page/runs": runs}
    return routes | {f"/api/v1/page/{name}": view(name) for name in (*VIEWS, *([] if live else ["parting"]))}


def _refusal(status: int, cause: object) -> Response:
    return PlainTextResponse(f"{cause}\n".encode(errors="replace"), status)
