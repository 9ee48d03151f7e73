"""The files under a folder that may be logs."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from gradlens_otel.history.store.reader import is_stored

_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".log", ".out", ".err", ".txt"}
_NOT_ENTERED = {"node_modules", "site-packages", "__pycache__"}


def logs_under(folder: Path, refuse: Callable[[OSError], None]) -> Iterator[Path]:
    """In the order of their names, with the folders of stored runs. Links to folders are not followed."""
    for above, folders, files in os.walk(folder, onerror=refuse):
        here = Path(above)
        if is_stored(here):
            folders.clear()
            yield here
            continue
        folders[:] = sorted(name for name in folders if name not in _NOT_ENTERED and not name.startswith("."))
        # In MLflow, a slash in a name makes a folder.
        of_mlflow = "metrics" in (folder.name, *here.relative_to(folder).parts)
        for name in sorted(files):
            suffix = Path(name.lower().removesuffix(".gz")).suffix
            named = suffix in _SUFFIXES or "tfevents" in name or (of_mlflow and not suffix)
            if named and not name.startswith(".") and os.path.isfile(here / name):  # a pipe would block
                yield here / name
