"""Rations the rendering of responses, which is Python time under the trainer's interpreter lock."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from gradlens_otel_exporters.http.budget import Budget

CPU_SHARE = 0.01  # of one core, however many requests come
BURST_SECONDS = 0.05  # of CPU time that may be spent ahead of that share
LONE_AFTER_SECONDS = 0.9  # a request after such a silence is never rationed, so 1 s scrapes are all fresh
MAX_WAIT_SECONDS = 0.5
MAX_AGE_SECONDS = 5.0


@dataclass
class _Entry:
    body: bytes = b""
    rendered: float = -math.inf  # when the rendering began
    asked: float = -math.inf


class BodyCache:
    """Gives a fresh body if it can afford one now or after a short wait, and otherwise the last one.

    Requests that wait together share one rendering. Only `expire` may be called from outside the event loop.
    """

    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}
        self._budget = Budget(CPU_SHARE, BURST_SECONDS, MAX_AGE_SECONDS)
        self._expired = -math.inf

    def expire(self) -> None:
        """Nothing rendered so far may be served again: an incident changed, or the run ended."""
        self._expired = time.monotonic()

    async def get(self, key: object, render: Callable[[], bytes]) -> tuple[bytes, float]:
        """The body, and the time on the monotonic clock at which it was true."""
        entry = self._entries.setdefault(key, _Entry())
        asked = time.monotonic()
        lone, entry.asked = asked - entry.asked >= LONE_AFTER_SECONDS, asked
        if (wait := self._budget.wait()) and not lone and self._usable(entry):
            if wait > MAX_WAIT_SECONDS:
                return entry.body, entry.rendered
            await asyncio.sleep(wait)
            if entry.rendered > asked and self._usable(entry):
                return entry.body, entry.rendered
        now, cpu = time.monotonic(), time.thread_time()
        entry.body, entry.rendered = render(), now
        self._budget.spend(time.thread_time() - cpu)
        return entry.body, entry.rendered

    def _usable(self, entry: _Entry) -> bool:
        return entry.rendered > max(self._expired, time.monotonic() - MAX_AGE_SECONDS)
