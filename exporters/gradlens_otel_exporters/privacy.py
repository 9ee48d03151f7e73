"""Takes code locations and file paths out of what anyone on the network can read."""

import re
from dataclasses import replace

from gradlens_otel.catalog import INCIDENT_INFO
from gradlens_otel.records import Snapshot

_LOCATION = re.compile(r", at .+:\d+ in [\w<>]+")
_CHECKPOINT = re.compile(r"(checkpoint: step [\d,]+) \(.*\)(?=, so )", re.DOTALL)
_PATH = re.compile(r"""(?<![^\s("'])(?:[~.]{0,2}/|[A-Za-z]:\\|\w+://)\S*[\w/]""")


def without_paths(snapshot: Snapshot) -> Snapshot:
    series = dict(snapshot.series)
    if INCIDENT_INFO in series:
        series[INCIDENT_INFO] = {
            (kind, layer, _redacted(message)): value
            for (kind, layer, message), value in series[INCIDENT_INFO].items()
        }
    incidents = tuple(replace(one, message=_redacted(one.message), checkpoint_path=None) for one in snapshot.incidents)
    return replace(snapshot, series=series, incidents=incidents)


def _redacted(message: str) -> str:
    return _PATH.sub("(path withheld)", _LOCATION.sub("", _CHECKPOINT.sub(r"\1", message)))
