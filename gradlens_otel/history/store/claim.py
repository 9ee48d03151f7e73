"""The claim that keeps a second process out of a rank's file, and tells a reader whether the writer lives."""

import errno
import fcntl
import os
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

_PROBE_SECONDS = 0.05  # for which a reader's look at the lock may keep a writer out

_claims: set["Claim"] = set()


class Claim:
    """A lock that ends with its process, and that forked children do not keep. Raises `BlockingIOError`."""

    def __init__(self, file: Path) -> None:
        self._path = _lock_of(file)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        _claims.add(self)
        try:
            if not _taken(self._descriptor):
                time.sleep(_PROBE_SECONDS)
                if not _taken(self._descriptor):
                    raise BlockingIOError
            with suppress(OSError):  # without it, readers go by silence
                os.ftruncate(self._descriptor, 0)
                os.write(self._descriptor, _whereabouts(self._descriptor))
        except BaseException:
            self._close()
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


def claim_on(file: Path) -> Literal["held", "ended", "unseen", "none"]:
    """`unseen` is no proof of an end: some network file systems show a lock only on the host that took it."""
    try:
        descriptor = os.open(_lock_of(file), os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return "none" if isinstance(error, FileNotFoundError) else "unseen"
    try:
        if _is_locked(descriptor):
            return "held"
        return "ended" if os.read(descriptor, 200) == _whereabouts(descriptor) else "unseen"
    except OSError:
        return "unseen"
    finally:
        os.close(descriptor)


def _lock_of(file: Path) -> Path:
    return file.resolve().with_name(f".{file.stem}.lock")


def _whereabouts(descriptor: int) -> bytes:
    """The same for two processes only if one kernel keeps this file's locks for both. Only Linux can tell."""
    found = os.fstat(descriptor)
    return b"%d %d " % (found.st_dev, found.st_ino) + Path("/proc/sys/kernel/random/boot_id").read_bytes()


def _is_locked(descriptor: int) -> bool:
    if sys.platform == "linux" and (answer := _open_file_lock(descriptor, "F_OFD_GETLK", fcntl.F_WRLCK)):
        return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)
    # Elsewhere, the only way to ask is to take it for a moment.
    if taken := _taken(descriptor):
        _lock(descriptor, False)
    return not taken


def _taken(descriptor: int) -> bool:
    try:
        _lock(descriptor, True)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        return False
    return True


def _lock(descriptor: int, take: bool) -> None:
    """The lock is the open file's. A process's own, as from lockf(), ends when it closes any copy or reader."""
    kind = fcntl.F_WRLCK if take else fcntl.F_UNLCK
    if sys.platform != "linux" or not _open_file_lock(descriptor, "F_OFD_SETLK", kind):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if take else fcntl.LOCK_UN)


def _open_file_lock(descriptor: int, command: str, kind: int) -> bytes | None:
    """Unlike flock(), this kind can be looked at without being taken. A sandbox's kernel may lack it."""
    # Python names the commands only if it was built on a new enough system.
    number = getattr(fcntl, command, {"F_OFD_GETLK": 36, "F_OFD_SETLK": 37}[command])
    try:
        return fcntl.fcntl(descriptor, number, struct.pack("h62x", kind))  # the zeros mean the whole file
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return None


def _in_child() -> None:
    for claim in list(_claims):
        claim._close()


os.register_at_fork(after_in_child=_in_child)
