"""Keeps slow and very frequent requests from taking the interpreter lock or the trainer's descriptors."""

import asyncio
import selectors
import threading
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from gradlens_otel_exporters.http.budget import Budget

REQUEST_SECONDS = 5.0  # for a TLS handshake, and again for a request's head
RESPONSE_PERIODS = 5  # further such periods for a client that is reading its answer
MAX_HEAD_BYTES = 16384

CPU_SHARE = 0.015  # of one core, for the whole server
BURST_SECONDS = 0.3  # of CPU time that may be spent ahead of that share
MAX_PAUSE_SECONDS = 0.25  # at a time
MAX_DEBT_SECONDS = 5.0

_TOO_SLOW = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class PacedSelector(selectors.PollSelector):
    """Rests the server's thread when it has used its share, since even a refusal takes time.

    It polls, since an epoll object would be shared with forked children, which could change it under us.
    """

    def __init__(self) -> None:
        super().__init__()
        self.released = threading.Event()  # set to stop pacing
        self._spent = self._rested_for = 0.0  # on the thread's CPU clock
        self._budget = Budget(CPU_SHARE, BURST_SECONDS, MAX_DEBT_SECONDS)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # It rests for the latest work only. An older debt spares renderings, and slows no cheap answer.
        debt, latest, self._rested_for = self._debt(), self._spent - self._rested_for, self._spent
        if pause := min(debt, latest / CPU_SHARE, MAX_PAUSE_SECONDS):
            self.released.wait(pause)
            timeout = None if timeout is None else max(0.0, timeout - pause)
        return super().select(timeout)

    def is_overspent(self) -> bool:
        """By more than the next pause makes up for. Only the server's thread may ask."""
        return self._debt() > MAX_PAUSE_SECONDS

    def _debt(self) -> float:
        spent = time.thread_time()
        self._budget.spend(spent - (self._spent or spent))
        self._spent = spent
        return self._budget.wait()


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

    def _set_alarm(self, periods: int = RESPONSE_PERIODS) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self.loop.call_later(REQUEST_SECONDS, self._ring, periods)

    def _ring(self, periods: int) -> None:
        unfinished = self.cycle and not self.cycle.response_complete
        answering = unfinished or self.transport.get_write_buffer_size()
        if answering and periods:
            self._set_alarm(periods - 1)
            return
        if not answering and self.conn.trailing_data[0]:  # on an idle connection this would be a stray answer
            self.transport.write(_TOO_SLOW)
        self.transport.abort()
