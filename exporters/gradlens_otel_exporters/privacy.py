"""Takes code locations and file paths out of what anyone on the network can read."""

import re
from dataclasses import replace
from typing import Any

from gradlens_otel.catalog import INCIDENT_INFO
from gradlens_otel.records import Snapshot

_LOCATION = re.compile(r", at .+:\d+ in [\w<>]+")
_CHECKPOINT = re.compile(r"(checkpoint: step [\d,]+) \(.*\)(?=, so )", re.DOTALL)
_PATH = re.compile(r"""(?<![^\s("'=])(?:[~.]{0,2}/|[A-Za-z]:\\|\w+://)\S*[\w/]""")


def without_paths(snapshot: Snapshot) -> Snapshot:
    series = dict(snapshot.series)
    if INCIDENT_INFO in series:
        series[INCIDENT_INFO] = {
            (kind, layer, _redacted(message)): value
            for (kind, layer, message), value in series[INCIDENT_INFO].items()
        }
    incidents = tuple(
        replace(one, message=_redacted(one.message), checkpoint_path=None) for one in snapshot.incidents
    )
    return replace(snapshot, series=series, incidents=incidents)


def page_without_paths(content: Any, key: str = "") -> Any:
    """The same for the page's JSON. Its arrays are base64, which may look like a path."""
    if isinstance(content, dict):
        return {
            name: None if name.endswith("path") else page_without_paths(value, name)
            for name, value in content.items()
        }
    if isinstance(content, list | tuple):
        return [page_without_paths(item, key) for item in content]
    return _redacted(content) if isinstance(content, str) and key in ("message", "marks") else content


def _redacted(message: str) -> str:
    return _PATH.sub("(path withheld)", _LOCATION.sub("", _CHECKPOINT.sub(r"\1", message)))
