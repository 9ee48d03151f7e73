"""Adds up named arrays over ranks through a key-value store, with no collective and no waiting.

Sums travel up a tree and totals come down it, so a rank talks to at most `FAN_OUT` + 1 others. Each edge has
one key for each direction. The reader deletes it, and the writer waits for that, so keys cannot pile up.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradlens_otel.records import Floats

FAN_OUT = 16
KEPT_SECONDS = 30.0  # after which what another rank never took, or never completed, is dropped
MOST_AWAITED = 1 << 23  # numbers of this rank's own, which bounds the memory while another is silent
_LONGEST_POST = 1 << 22  # bytes, unless one row is longer; the store refuses twice this

Key = tuple[int, int]
Terms = Mapping[str, Floats]  # a total has each name that any rank gave


@dataclass(slots=True)
class _Sum:
    since: float
    terms: dict[str, Floats] = field(default_factory=dict)
    count: int = 0


class Node:
    """Rank number `index` of `size`. One thread uses it, by calling `exchange` again and again."""

    def __init__(self, store: Any, prefix: str, index: int, size: int) -> None:
        self._store = store
        self._prefix = prefix
        self._index = index
        self._children = range(FAN_OUT * index + 1, min(size, FAN_OUT * (index + 1) + 1))
        self._sums: dict[Key, _Sum] = {}
        self._awaited: dict[Key, tuple[float, int]] = {}  # since when, and how many numbers
        self._numbers = 0
        self._outgoing: defaultdict[str, list[tuple[float, bytes]]] = defaultdict(list)
        self._unread: set[str] = set()
        for slot in self._own_slots():
            store.delete_key(slot)  # an earlier attempt may have left one

    @property
    def busy(self) -> bool:
        return bool(self._awaited or any(self._outgoing.values()))

    def add(self, key: Key, terms: Terms, now: float) -> None:
        if self._numbers < MOST_AWAITED:
            self._awaited[key] = now, (size := sum(map(len, terms.values())))
            self._numbers += size
            self._merge(key, terms, now)

    def exchange(self, now: float) -> dict[Key, Terms]:
        """Take the post and send what is ready. Gives the totals that have become known."""
        for child in self._children:
            for key, terms in self._take(self._slot("up", child)):
                self._merge(key, terms, now)
        complete = [key for key, partial in self._sums.items() if partial.count > len(self._children)]
        totals: dict[Key, Terms] = {key: self._sums.pop(key).terms for key in complete}
        if self._index:
            self._outgoing[self._slot("up", self._index)] += [(now, _row(*one)) for one in totals.items()]
            totals = dict(self._take(self._slot("down", self._index)))
        rows = [(now, _row(*one)) for one in totals.items()] if self._children else []
        for child in self._children:
            self._outgoing[self._slot("down", child)] += rows
        for slot, queued in self._outgoing.items():
            if queued and not (slot in self._unread and self._store.check([slot])):
                count = max(1, _LONGEST_POST // max(len(row) for _, row in queued))
                self._store.set(slot, b"".join(row for _, row in queued[:count]))
                self._unread.add(slot)
                del queued[:count]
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

    def _take(self, slot: str) -> Iterator[tuple[Key, Terms]]:
        post = b""
        if self._store.check([slot]):
            post = self._store.get(slot)
            self._store.delete_key(slot)
        return _rows(post)

    def _merge(self, key: Key, terms: Terms, now: float) -> None:
        partial = self._sums.setdefault(key, _Sum(now))
        for name, values in terms.items():
            partial.terms[name] = values + partial.terms[name] if name in partial.terms else values
        partial.count += 1

    def _forget(self, before: float, known: dict[Key, Terms]) -> None:
        self._sums = {key: partial for key, partial in self._sums.items() if partial.since >= before}
        recent = ((key, one) for key, one in self._awaited.items() if one[0] >= before)
        self._awaited = {key: one for key, one in recent if key not in known}
        self._numbers = sum(size for _, size in self._awaited.values())
        for queued in self._outgoing.values():
            queued[:] = [item for item in queued if item[0] >= before]


def _row(key: Key, terms: Terms) -> bytes:
    """A line that gives the key and each name's size, and then the numbers."""
    head = json.dumps([key, {name: len(values) for name, values in terms.items()}]).encode()
    return b"".join([head, b"\n", *(values.astype("<f8").tobytes() for values in terms.values())])


def _rows(post: bytes) -> Iterator[tuple[Key, Terms]]:
    start = 0
    while start < len(post):
        end = post.index(b"\n", start) + 1
        (step, reading), sizes = json.loads(post[start:end])
        start, terms = end, {}
        for name, size in sizes.items():
            terms[name] = np.frombuffer(post, "<f8", size, start)
            start += 8 * size
        yield (step, reading), terms
