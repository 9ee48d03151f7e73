"""The pages that are open on a live run. They ask all the time, so that each learns at once how it ended."""

import asyncio
import contextlib
import threading
import time

from starlette.requests import Request

HOLD_SECONDS = 2.0  # for which a page's question waits for the end
FAREWELL_SECONDS = 5.0  # the longest that open pages hold up the end of a run
_GONE_SECONDS = HOLD_SECONDS + 1.5  # since its last question, after which a page counts as closed
_MOST = 32


class Visitors:
    """A page names itself in its requests. It is `told` once it has taken all that it shows."""

    def __init__(self) -> None:
        self.ended = False
        self._asked: dict[str, float] = {}
        self._told: set[str] = set()
        self._changed = threading.Condition()
        self._ending = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def hold(self, request: Request) -> bool:
        """Waits a while for the run's end. True if that has come, and is news to this page."""
        self._loop, page = asyncio.get_running_loop(), _name(request)
        if not page:  # it shows another run, which had this address before
            return False
        with self._changed:
            self._asked.pop(page, None)
            self._asked[page] = time.monotonic()
            if len(self._asked) > _MOST:
                self._told.discard(oldest := next(iter(self._asked)))
                del self._asked[oldest]
            self._changed.notify_all()
        if not self.ended:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), HOLD_SECONDS)
        if await request.is_disconnected():
            with self._changed:
                self._asked.pop(page, None)
                self._changed.notify_all()
        return self.ended and page not in self._told

    def told(self, request: Request) -> None:
        with self._changed:
            self._told |= {_name(request)} & self._asked.keys()
            self._changed.notify_all()

    def any_open(self) -> bool:
        with self._changed:
            return bool(self._open(time.monotonic()))

    def end(self) -> None:
        self.ended = True
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._ending.set)

    def wait(self, ended: float, linger: float | None, awaited: bool) -> None:
        """Until each open page is told. One that is `awaited` knew a dead process, and is yet to find this one."""
        seconds = FAREWELL_SECONDS if linger is None else min(linger, FAREWELL_SECONDS)
        with self._changed:
            self._changed.wait_for(
                lambda: (self._asked or not awaited) and self._open(ended) <= self._told,
                ended + seconds - time.monotonic(),
            )

    def _open(self, now: float) -> set[str]:
        return {page for page, asked in self._asked.items() if now - asked < _GONE_SECONDS}


def _name(request: Request) -> str:
    return request.query_params.get("page", "")[:32]
