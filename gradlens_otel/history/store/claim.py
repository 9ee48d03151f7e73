"""The claim that keeps a second process out of a rank's file."""

import errno
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_claims: set["Claim"] = set()


class Claim:
    """A lock that ends with its process, and that forked children do not keep. Raises `BlockingIOError`."""

    def __init__(self, file: Path) -> None:
        self._path = file.resolve().with_name(f".{file.stem}.lock")
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        _claims.add(self)
        try:
            _lock(self._descriptor, True)
        except BaseException as error:
            self._close()
            if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EAGAIN):
                raise BlockingIOError from None
            raise

    def holds(self) -> bool:
        """False once the lock's file has been moved, deleted or replaced."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except OSError:
            return False

    def release(self) -> None:
        if self in _claims:
            with suppress(OSError):  # closing is not enough while a new child has yet to close its copy
                _lock(self._descriptor, False)
            self._close()

    def _close(self) -> None:
        _claims.discard(self)
        with suppress(OSError):
            os.close(self._descriptor)


def _lock(descriptor: int, take: bool) -> None:
    """The lock is the open file's. A process's own, as from lockf(), ends when it closes any copy or reader."""
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if take else msvcrt.LK_UNLCK, 1)
        return
    if sys.platform == "linux":
        # Unlike flock() on Linux, this kind also excludes the lockf() of release 0.1. Python names the command
        # only if it was built on a new enough system. The zeros of `struct flock` mean the whole file.
        request = struct.pack("h62x", fcntl.F_WRLCK if take else fcntl.F_UNLCK)
        try:
            fcntl.fcntl(descriptor, getattr(fcntl, "F_OFD_SETLK", 37), request)
            return
        except OSError as error:
            if error.errno != errno.EINVAL:  # a sandbox's kernel may lack it
                raise
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if take else fcntl.LOCK_UN)


def _in_child() -> None:
    for claim in list(_claims):
        claim._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
