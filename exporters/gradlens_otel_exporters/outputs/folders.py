"""One process's file in a folder that many share and that another program reads at any moment."""

import contextlib
import os
import re
from pathlib import Path

from gradlens_otel.bounds import digest
from gradlens_otel.paths import absolute, replacing

PREFIX = "gradlens-"


class SharedFile:
    """Written whole or not at all. Files of its kind go stale when nobody writes them."""

    def __init__(self, directory: str, name: str, suffix: str, stale_after: float) -> None:
        readable = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:80]
        self.path = Path(directory, f"{PREFIX}{readable}-{digest(name, 8)}{suffix}")
        with contextlib.suppress(OSError):  # each write tries again, and tells
            self.path = absolute(str(self.path))
        # Strict, so that no file of the user's can match. The last part is a write that was cut short.
        self._ours = re.compile(rf"{PREFIX}.*-[0-9a-f]{{8}}{re.escape(suffix)}(\.\d+\.tmp)?")
        self._stale_after = stale_after

    def write(self, content: bytes) -> None:
        self.path = absolute(str(self.path))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as partial:
            partial.write_bytes(content)
            partial.chmod(0o644)  # the reader runs as another user

    def remove_stale_neighbours(self) -> None:
        now = self.path.stat().st_mtime  # the file server's clock, which may not be this machine's
        for name in filter(self._ours.fullmatch, os.listdir(self.path.parent)):
            with contextlib.suppress(OSError):  # it is another user's, or another process came first
                if now - (other := self.path.with_name(name)).stat().st_mtime > self._stale_after:
                    other.unlink()
