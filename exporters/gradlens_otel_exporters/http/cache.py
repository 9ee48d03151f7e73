"""Spares the rendering of responses, which is Python time under the trainer's interpreter lock."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

LONE_AFTER_SECONDS = 0.9  # a request after such a silence is always rendered, so 1 s scrapes are all fresh
MAX_AGE_SECONDS = 5.0


@dataclass
class _Entry:
    body: bytes = b""
    rendered: float = -math.inf  # when the rendering began
    asked: float = -math.inf


class BodyCache:
    """Gives a fresh body, unless the server is `overspent`. Only `expire` may be called from another thread."""

    def __init__(self, overspent: Callable[[], bool]) -> None:
        self._entries: dict[object, _Entry] = {}
        self._overspent = overspent
        self._expired = -math.inf

    def expire(self) -> None:
        """Nothing rendered so far may be served again: an incident changed, or the run ended."""
        self._expired = time.monotonic()

    def get(self, key: object, render: Callable[[], bytes]) -> tuple[bytes, float]:
        """The body, and the time on the monotonic clock at which it was true."""
        entry = self._entries.setdefault(key, _Entry())
        now = time.monotonic()
        lone, entry.asked = now - entry.asked >= LONE_AFTER_SECONDS, now
        if lone or entry.rendered <= max(self._expired, now - MAX_AGE_SECONDS) or not self._overspent():
            entry.body, entry.rendered = render(), now
        return entry.body, entry.rendered
