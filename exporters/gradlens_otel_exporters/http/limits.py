"""Keeps slow and very frequent requests from taking the interpreter lock or the trainer's descriptors."""

import asyncio
import selectors
import threading
import time
from typing import TYPE_CHECKING, Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from gradlens_otel_exporters.http.budget import Budget

REQUEST_SECONDS = 5.0  # for a TLS handshake, and again for a request's head
RESPONSE_TURNS = 5  # further such periods for a client that is reading its answer
MAX_HEAD_BYTES = 16384

CPU_SHARE = 0.015  # of one core, for the whole server
BURST_SECONDS = 0.3  # of CPU time that may be spent ahead of that share
MAX_PAUSE_SECONDS = 0.25

_TOO_SLOW = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"

# An epoll object would be shared with forked children, which could change it under us.
if TYPE_CHECKING or not hasattr(selectors, "PollSelector"):
    _Selector = selectors.SelectSelector
else:
    _Selector = selectors.PollSelector


class PacedSelector(_Selector):
    """Rests the server's thread when it has used its share, since even a refusal takes time."""

    def __init__(self) -> None:
        super().__init__()
        self.released = threading.Event()  # set to stop pacing
        self._spent: float | None = None
        self._budget = Budget(CPU_SHARE, BURST_SECONDS, MAX_PAUSE_SECONDS)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        spent = time.thread_time()
        self._budget.spend(spent - (self._spent or spent))
        self._spent = spent
        if pause := self._budget.wait():
            self.released.wait(pause)
            timeout = None if timeout is None else max(0.0, timeout - pause)
        return super().select(timeout)


class ImpatientProtocol(H11Protocol):
    """uvicorn would wait for ever for a request to be completed, or an answer to be read."""

    _alarm: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._set_alarm()

    def on_response_complete(self) -> None:
        self._set_alarm()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        super().connection_lost(exc)

    def _set_alarm(self, turns: int = RESPONSE_TURNS) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self.loop.call_later(REQUEST_SECONDS, self._ring, turns)

    def _ring(self, turns: int) -> None:
        answering = (
            self.cycle and not self.cycle.response_complete
        ) or self.transport.get_write_buffer_size()
        if answering and turns:
            self._set_alarm(turns - 1)
            return
        if not answering and self.conn.trailing_data[0]:  # on an idle connection this would be a stray answer
            self.transport.write(_TOO_SLOW)
        self.transport.abort()
