"""Keeps an eye on the files of a live run's checkpoints, from a thread of its own."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from gradlens_otel.checkpoints.advice import place_of
from gradlens_otel.checkpoints.file_state import FileListing, listing_of, state_of, whole_or_not
from gradlens_otel.guard import Guard
from gradlens_otel.records import Checkpoint, FileState

PERIOD = 2.0  # seconds between two rounds, at least
_SHARE = 0.005  # of the time, that rounds may take
_AT_REST = 1.0  # seconds without a change, after which a checkpoint counts as written
_AWAITED = 600.0  # seconds for which a checkpoint that is not there may still appear
_MOST = 400
_SAMPLING_RANKS = 8  # so that a thousand ranks do not all read from each checkpoint


@dataclass
class _Followed:
    place: str
    time: float  # of the call of checkpoint(), by which `Checkpoints` knows it
    stamp: str = ""
    growing: FileListing | None = None  # while it may still be being written
    changed: float = 0.0


class CheckpointFiles:
    """`found` has the state and the stamp of each checkpoint, by its time. It is replaced as a whole."""

    def __init__(self, rank: int, world_size: int, guard: Guard) -> None:
        self.found: dict[float, tuple[FileState, str]] = {}
        self._guard = guard
        self._period = max(PERIOD, world_size / 10)  # every rank looks, at one file server
        self._sampled = rank < _SAMPLING_RANKS
        self._followed: dict[str, _Followed] = {}
        self._asked: SimpleQueue[_Followed | SimpleQueue[None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def follow(self, path: str, wall_time: float) -> None:
        """Call as soon as a checkpoint is saved, since the next may take its place. It touches no disk."""
        if "://" not in path:
            with suppress(FileNotFoundError):  # the working directory is gone
                place = os.path.abspath(os.path.expanduser(path))
                self._ask(_Followed(place, wall_time, changed=time.monotonic()))

    def follow_stamped(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Those of an earlier process."""
        for one in checkpoints:
            if one.stamp:
                self._ask(_Followed(place_of(one), one.time, one.stamp))

    def refresh(self, patience: float) -> None:
        """Look now, and wait that long at most."""
        if self._thread is not None and self._thread.is_alive():
            done: SimpleQueue[None] = SimpleQueue()
            self._asked.put(done)
            with suppress(Empty):
                done.get(timeout=patience)

    def stop(self) -> None:
        self._asked.put(None)
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(0.2)

    def _ask(self, followed: _Followed) -> None:
        self._asked.put(followed)
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="gradlens-checkpoints", daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        due = time.monotonic() + self._period
        while True:
            try:
                asked = self._asked.get(timeout=max(0.0, due - time.monotonic()))
            except Empty:
                asked = SimpleQueue()
            if asked is None:
                return
            if isinstance(asked, _Followed):
                self._guard(self._add, asked)
                continue
            began = time.monotonic()
            for followed in reversed(self._followed.values()):
                self._guard(self._look, followed)
            due = time.monotonic() + max(self._period, (time.monotonic() - began) / _SHARE)
            asked.put(None)

    def _add(self, followed: _Followed) -> None:
        # One that is asked for again has been renamed.
        self._followed = {place: one for place, one in self._followed.items() if one.time != followed.time}
        other = self._followed.get(followed.place)
        if other is not None and followed.stamp:
            return  # this process has saved there already
        if other is not None:
            self.found = self.found | {self._followed.pop(followed.place).time: ("overwritten", other.stamp)}
        self._followed[followed.place] = followed
        if len(self._followed) > _MOST:
            del self._followed[next(iter(self._followed))]
        self.found = dict(list(self.found.items())[-2 * _MOST :])
        self._look(followed, first=True)

    def _look(self, one: _Followed, first: bool = False) -> None:
        state: FileState = "missing"
        if one.growing is not None or (not one.stamp and time.monotonic() - one.changed < _AWAITED):
            try:
                now = listing_of(one.place)
            except OSError:
                return
            if first and now and now.contents and one.time + 0.5 < now.newest / 1e9 <= time.time():
                one.stamp = now._replace(contents="later").stamp()  # we came too late to see what was saved
            else:
                _follow_writing(one, now, self._sampled)
        if one.stamp:
            state = state_of(one.stamp) if one.growing is None else whole_or_not(one.growing)
        if self.found.get(one.time) != (state, one.stamp):
            self.found = self.found | {one.time: (state, one.stamp)}


def _follow_writing(one: _Followed, now: FileListing | None, sampled: bool) -> None:
    before = one.growing
    if now is None or (before is not None and not now.has_only_grown(before)):
        one.growing = None
    elif now != before:
        one.stamp = now.stamp(sampled)
        one.growing, one.changed = None if now.contents else now, time.monotonic()
    elif time.monotonic() - one.changed > _AT_REST:
        one.growing = None
