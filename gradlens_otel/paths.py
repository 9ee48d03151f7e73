"""The paths that users name, and writing to them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def absolute(path: str) -> Path:
    """Raises `OSError` if it starts from a home or a working directory that is not there."""
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise OSError(errno.ENOENT, "there is no home directory for its ~")
    try:
        return Path(expanded).absolute()
    except OSError as error:
        raise OSError(error.errno, "the working directory is gone") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write that then takes the place of `path`, so that a reader sees all of it or none."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
