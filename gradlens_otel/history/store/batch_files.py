"""The batches that `save_batches` writes beside a rank's file."""

from pathlib import Path

SHARE = 0.25  # of a rank's room


def write_batch(folder: Path, name: str, content: bytes, rank: int, room: float) -> None:
    """The rank's oldest ones make room for it. It must not be larger than `room` by itself."""
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    earlier = sorted(path.parent.glob(f"rank-{rank}-step-*"), key=lambda one: one.stat().st_mtime_ns)
    while earlier and len(content) + sum(one.stat().st_size for one in earlier) > room:
        earlier.pop(0).unlink()
    unfinished = path.with_suffix(".part")
    unfinished.write_bytes(content)
    unfinished.replace(path)
