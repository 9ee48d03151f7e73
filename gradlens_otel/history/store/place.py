"""Where a run is stored."""

import re
from pathlib import Path

from gradlens_otel.bounds import digest


def folder_name(run: str) -> str:
    """The run's name, unless it could lead out of the directory or is no name for a folder."""
    safe = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|^\.|[. ]$', "_", run)
    safe = safe.encode()[:200].decode(errors="ignore")
    return run if safe == run else f"{safe}-{digest(run, 8)}"


def share_of(limit_bytes: float, rank: int, world_size: int) -> float:
    """Rank 0 keeps the layers' detail, so half of a run's room is its own."""
    if world_size == 1:
        return limit_bytes
    return limit_bytes / 2 if rank == 0 else limit_bytes / 2 / (world_size - 1)


def version_of(path: Path) -> tuple[int, int, int] | None:
    """Differs once a file has been written or replaced. None if there is none."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
