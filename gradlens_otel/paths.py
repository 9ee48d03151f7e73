"""The paths that settings name."""

import errno
import os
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
