"""Adds up arrays over ranks through a key-value store, with no collective and no waiting.

Sums travel up a tree and totals come down it, so a rank talks to at most `FAN_OUT` + 1 others. Each edge has
one key for each direction. The reader deletes it, and the writer waits for that, so keys cannot pile up.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradlens_otel.records import Floats

FAN_OUT = 16
KEPT_SECONDS = 30.0  # after which what another rank never took, or never completed, is dropped

Key = tuple[int, int]


@dataclass(slots=True)
class _Sum:
    values: Floats
    since: float
    count: int = 0


class Node:
    """Rank number `index` of `size`. One thread uses it, by calling `turn` again and again."""

    def __init__(self, store: Any, prefix: str, index: int, size: int, width: int) -> None:
        self._store = store
        self._prefix = prefix
        self._index = index
        self._width = width
        self._children = range(FAN_OUT * index + 1, min(size, FAN_OUT * (index + 1) + 1))
        self._sums: dict[Key, _Sum] = {}
        self._awaited: dict[Key, float] = {}
        self._outgoing: defaultdict[str, list[tuple[float, Floats]]] = defaultdict(list)
        self._unread: set[str] = set()
        for slot in self._own_slots():
            store.delete_key(slot)  # an earlier attempt may have left one

    @property
    def busy(self) -> bool:
        return bool(self._awaited or any(self._outgoing.values()))

    def add(self, key: Key, values: Floats, now: float) -> None:
        self._awaited[key] = now
        self._merge(key, values, now)

    def turn(self, now: float) -> dict[Key, Floats]:
        """Take the post and send what is ready. Gives the totals that have become known."""
        for child in self._children:
            for row in self._take(self._slot("up", child)):
                self._merge(_key(row), row[2:], now)
        complete = [key for key, partial in self._sums.items() if partial.count > len(self._children)]
        rows = [np.concatenate((key, self._sums.pop(key).values)) for key in complete]
        if self._index:
            self._outgoing[self._slot("up", self._index)] += [(now, row) for row in rows]
            rows = list(self._take(self._slot("down", self._index)))
        for child in self._children:
            self._outgoing[self._slot("down", child)] += [(now, row) for row in rows]
        for slot, queued in self._outgoing.items():
            if queued and not (slot in self._unread and self._store.check([slot])):
                self._store.set(slot, np.stack([row for _, row in queued]).astype("<f8").tobytes())
                self._unread.add(slot)
                queued.clear()
        totals = {_key(row): row[2:] for row in rows}
        self._forget(now - KEPT_SECONDS, totals)
        return totals

    def is_delivered(self) -> bool:
        self._unread = {slot for slot in self._unread if self._store.check([slot])}
        return not self._unread and not any(self._outgoing.values())

    def withdraw(self) -> None:
        for slot in self._unread:
            self._store.delete_key(slot)

    def _slot(self, direction: str, child: int) -> str:
        return f"{self._prefix}/{direction}/{child}"

    def _own_slots(self) -> list[str]:
        return [self._slot("up", self._index), *(self._slot("down", child) for child in self._children)]

    def _take(self, slot: str) -> Floats:
        post = b""
        if self._store.check([slot]):
            post = self._store.get(slot)
            self._store.delete_key(slot)
        return np.frombuffer(post, "<f8").reshape(-1, 2 + self._width)

    def _merge(self, key: Key, values: Floats, now: float) -> None:
        partial = self._sums.setdefault(key, _Sum(np.zeros(self._width), now))
        partial.values += values
        partial.count += 1

    def _forget(self, before: float, known: dict[Key, Floats]) -> None:
        self._sums = {key: partial for key, partial in self._sums.items() if partial.since >= before}
        self._awaited = {key: at for key, at in self._awaited.items() if at >= before and key not in known}
        for queued in self._outgoing.values():
            queued[:] = [item for item in queued if item[0] >= before]


def _key(row: Floats) -> Key:
    return int(row[0]), int(row[1])
