"""Tells the user's own Prometheus on this host of an endpoint. It needs no setting."""

import contextlib
import os
import stat
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from gradlens_otel.paths import replacing
from gradlens_otel_exporters.encoding import to_json

# Not TMPDIR, which differs between a job and a shell, and not the home, which hosts may share.
FOLDER = Path(f"/tmp/gradlens-otel-targets-{os.geteuid()}")
_STALE_SECONDS = 600.0


def own_folder() -> Path:
    """Makes it, and removes what killed runs left there. Raises `OSError` if another user could write to it."""
    with contextlib.suppress(FileExistsError):
        FOLDER.mkdir(0o755)
        FOLDER.chmod(0o755)  # it holds only ports, and a Prometheus of the system's may read it
    found = FOLDER.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o022:
        raise PermissionError(f"{FOLDER} is not a folder that only you can write to. Have it removed.")
    for other in FOLDER.glob("gradlens-*-*.json"):
        with contextlib.suppress(OSError, ValueError, OverflowError):  # it is gone, or is not ours
            stale = time.time() - other.stat().st_mtime > _STALE_SECONDS
            if stale and not psutil.pid_exists(int(other.stem.split("-")[1])):
                other.unlink()
    return FOLDER


def announce(url: str, everywhere: bool) -> Path:
    """The caller removes the file that this gives."""
    parts = urlsplit(url)
    target = f"127.0.0.1:{parts.port}" if everywhere else parts.netloc
    path = own_folder() / f"gradlens-{os.getpid()}-{parts.port}.json"
    with replacing(path) as partial:
        partial.write_bytes(to_json([{"targets": [target], "labels": {"__scheme__": parts.scheme}}]))
        partial.chmod(0o644)
    return path
