"""Takes code locations and file paths out of what anyone on the network can read."""

import re
from dataclasses import replace
from typing import Any

from gradlens_otel.catalog import INCIDENT_INFO, RUN_FAILURE
from gradlens_otel.records import Failure, Snapshot

_LOCATION = re.compile(r", at .+:\d+ in [\w<>]+")
_CHECKPOINT = re.compile(r"(checkpoint: step [\d,]+) \(.*\)(?=, so )", re.DOTALL)
_PATH = re.compile(r"""(?<![^\s("'=])(?:[~.]{0,2}/|[A-Za-z]:\\|\w+://)\S*[\w/]""")
_FILE = re.compile(r"""(['"])[^'"]*[/\\][^'"]*\1|\S*[/\\]\S*|(?<![\w.-])[\w.-]+\.[A-Za-z]\w*(?::\d+)?""")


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
    verdict = snapshot.verdict
    if verdict.failure is not None:
        failure = Failure(verdict.failure.type, _without_files(verdict.failure.message))
        verdict, series[RUN_FAILURE] = replace(verdict, failure=failure), {(failure.type, failure.message): 1}
    return replace(snapshot, series=series, incidents=incidents, verdict=verdict)


def page_without_paths(content: Any, key: str = "") -> Any:
    """The same for the page's JSON. Its arrays are base64, which may look like a path."""
    if isinstance(content, dict):
        if key == "failure":
            return content | {"message": _without_files(content["message"])}
        return {
            name: None if name.endswith("path") else page_without_paths(value, name)
            for name, value in content.items()
        }
    if isinstance(content, list | tuple):
        return [page_without_paths(item, key) for item in content]
    if isinstance(content, str) and key == "error_message":
        return _without_files(content)
    return _redacted(content) if isinstance(content, str) and key in ("message", "marks") else content


def _without_files(text: str) -> str:
    """An exception's text is not ours, so whatever looks like a file's name goes too."""
    return _FILE.sub("(path withheld)", text)


def _redacted(message: str) -> str:
    return _PATH.sub("(path withheld)", _LOCATION.sub("", _CHECKPOINT.sub(r"\1", message)))
