"""Tells a Prometheus on this host of an endpoint that is not on the usual port. It needs no setting."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from gradlens_otel_exporters.encoding import to_json

FOLDER = Path("/tmp/gradlens-otel-targets")  # not TMPDIR, since deploy/prometheus/prometheus.yml names it
_STALE_SECONDS = 600.0


def announce(url: str, everywhere: bool) -> Path:
    """The folder is shared by the host's users, as /tmp is. The caller removes the file that this gives."""
    with contextlib.suppress(FileExistsError):
        FOLDER.mkdir()
        FOLDER.chmod(0o1777)
    parts = urlsplit(url)
    target = f"127.0.0.1:{parts.port}" if everywhere else parts.netloc
    with tempfile.NamedTemporaryFile(dir=FOLDER, suffix=".tmp", delete=False) as file:
        file.write(to_json([{"targets": [target], "labels": {"__scheme__": parts.scheme}}]))
        os.chmod(file.name, 0o644)  # the reader runs as another user
    for other in FOLDER.glob("gradlens-*-*.json"):
        with contextlib.suppress(OSError, ValueError, OverflowError):  # it is another user's, or is gone
            if time.time() - other.stat().st_mtime > _STALE_SECONDS and not psutil.pid_exists(
                int(other.stem.split("-")[1])
            ):
                other.unlink()
    return Path(file.name).replace(FOLDER / f"gradlens-{os.getpid()}-{parts.port}.json")
