"""Whether a checkpoint's files still are what was saved. Every call here may block on the disk."""

import functools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from gradlens_otel.checkpoints.digests import digest_of, is_cut_short, sampled_digest, zip_digest
from gradlens_otel.records import Checkpoint, FileState

_MOST_FILES = 20_000  # of a folder
_MOST_SAMPLED = 1024  # files; a folder with more is known by their sizes and times alone
_MOST_NAMED = 64  # files whose names a stamp holds, to tell them from later ones when all have been touched
_SAMPLES, _LEAST_SAMPLES = 256, 4  # of a checkpoint, and of each of its files
_WRITTEN_LATER = 60  # seconds, allowing for a file server's clock


class FileListing(NamedTuple):
    """A checkpoint at one moment."""

    place: str  # the absolute path
    files: dict[str, tuple[int, int]]  # each one's size, and when it was written, in nanoseconds
    contents: str  # of a complete zip file, as torch.save writes: a digest of its members' checksums

    @property
    def newest(self) -> int:
        return max((written for _, written in self.files.values()), default=0)

    @property
    def version(self) -> str:
        return self.digest(self.newest)

    def stamp(self, sampled: bool = False) -> str:
        """With `sampled` it reads pieces of the files, by which they are still known when their times have changed."""
        stamp: list[object] = [self.place, self.newest, self.version, self.contents]
        if sampled and not self.contents:
            names = tuple(self.files) if len(self.files) <= _MOST_NAMED else None
            with suppress(OSError):
                if fingerprint := _fingerprint(self.place, names, self.version):
                    stamp += [fingerprint, names]
        return json.dumps(stamp)

    def digest(self, until: int) -> str:
        """Files that were added to a folder later do not count."""
        return digest_of(sorted((name, *marks) for name, marks in self.files.items() if marks[1] <= until))

    def has_only_grown(self, before: "FileListing") -> bool:
        """As a checkpoint does while other ranks, or a thread, are still writing it."""
        return all(
            (now := self.files.get(name, (-1, 0))) == marks or now[0] > marks[0]
            for name, marks in before.files.items()
        )


def listing_of(place: str) -> FileListing | None:
    """None if there is nothing at that path. Raises `OSError` if that cannot be told."""
    try:
        if os.path.isdir(place):
            files = dict(islice(_files_in(place), _MOST_FILES))
            return FileListing(place, files, "") if files else None
        found = os.stat(place)
        contents = zip_digest(place) if os.path.isfile(place) else ""
        return FileListing(place, {"": (found.st_size, found.st_mtime_ns)}, contents)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def state_of(stamp: str, same_host: bool = True) -> FileState:
    place, newest, digest, contents, *sampled = json.loads(stamp)
    try:
        if (now := listing_of(place)) is None:
            return "deleted" if same_host or os.path.isdir(os.path.dirname(place)) else "unchecked"
        same = now.contents == contents if contents else now.digest(newest) == digest
        if sampled and not same:
            fingerprint, names = sampled[:2]
            with suppress(OSError):  # it has changed, and nothing shows that only its times have
                same = _fingerprint(place, names and tuple(names), now.version) == fingerprint
    except OSError:
        return "unchecked"
    return whole_or_not(now) if same else "overwritten"


def whole_or_not(now: FileListing) -> FileState:
    return "incomplete" if not now.contents and is_cut_short(now.place) else "present"


def as_they_are_now(checkpoints: Sequence[Checkpoint], same_host: bool) -> list[Checkpoint]:
    """A stored run's checkpoints, in the order of saving, each with the present state of its file."""
    last_at = {one.path: one for one in checkpoints}

    def state(one: Checkpoint) -> FileState:
        if last_at[one.path] is not one:
            return "overwritten"
        now = state_of(one.stamp, same_host) if one.stamp else _without_stamp(one)
        return one.file if now == "unchecked" and one.file != "present" else now

    return [replace(one, file=state(one)) for one in checkpoints]


def _without_stamp(checkpoint: Checkpoint) -> FileState:
    """The run was killed before it had looked, or was stored by a release that did not."""
    if checkpoint.file != "unchecked":
        return checkpoint.file
    try:
        now = listing_of(checkpoint.path)
    except OSError:
        return "unchecked"
    if now is None:
        return "deleted" if os.path.isdir(os.path.dirname(checkpoint.path)) else "unchecked"
    if whole_or_not(now) == "incomplete":
        return "incomplete"
    oldest = min(written for _, written in now.files.values())
    return "overwritten" if oldest / 1e9 > checkpoint.time + _WRITTEN_LATER else "unchecked"


def _files_in(folder: str) -> Iterator[tuple[str, tuple[int, int]]]:
    for parent, folders, names in os.walk(folder):
        folders.sort()
        for name in sorted(name for name in names if not name.endswith(".tmp")):
            try:
                found = os.stat(path := os.path.join(parent, name))
            except FileNotFoundError:
                continue
            yield path[len(folder) :], (found.st_size, found.st_mtime_ns)


@functools.lru_cache(maxsize=1024)  # or a touched checkpoint would be read again at every look
def _fingerprint(place: str, names: tuple[str, ...] | None, version: str) -> str:
    """Of what those files hold, or all files. Empty unless they are at that `version` until they have been read."""
    if (now := listing_of(place)) is None or not now.files.keys() >= set(names or ()):
        return ""
    names = names or tuple(now.files)
    if len(names) > _MOST_SAMPLED or not all(os.path.isfile(place + name) for name in names):
        return ""  # a pipe would block
    samples = max(_LEAST_SAMPLES, _SAMPLES // len(names))
    found = [(name, zip_digest(place + name) or sampled_digest(place + name, samples)) for name in names]
    return digest_of(found) if now.version == version and listing_of(place) == now else ""
