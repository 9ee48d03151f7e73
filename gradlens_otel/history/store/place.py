"""Where a run is stored, and the claim that keeps a second process out of its file."""

import errno
import hashlib
import os
import re
import sys
import threading
from pathlib import Path

_held: set[Path] = set()  # a process's own locks never refuse it, and closing one would drop the other
_holding = threading.Lock()


def folder_name(run: str) -> str:
    """The run's name, unless it could lead out of the directory or is no name for a folder."""
    safe = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|^\.|[. ]$', "_", run)
    safe = safe.encode()[:200].decode(errors="ignore")
    return (
        run if safe == run else f"{safe}-{hashlib.sha256(run.encode(errors='surrogatepass')).hexdigest()[:8]}"
    )


def share_of(limit_bytes: float, rank: int, world_size: int) -> float:
    """Rank 0 keeps the layers' detail, so half of a run's room is its own."""
    if world_size == 1:
        return limit_bytes
    return limit_bytes / 2 if rank == 0 else limit_bytes / 2 / (world_size - 1)


class Claim:
    """A lock that ends with its process, and that forked children do not inherit. Raises `BlockingIOError`."""

    def __init__(self, file: Path) -> None:
        self._path = file.resolve().with_name(f".{file.stem}.lock")
        with _holding:
            if self._path in _held:
                raise BlockingIOError
            _held.add(self._path)
        self._descriptor: int | None = None
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            _lock(self._descriptor)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        _held.discard(self._path)


def _lock(descriptor: int) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise BlockingIOError from None
        raise


def _forget() -> None:
    global _holding
    _holding = threading.Lock()
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
