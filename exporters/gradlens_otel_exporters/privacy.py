"""Takes code locations and file paths out of what anyone on the network can read.

Each text of ours comes with a redacted form, and one that has none is withheld.
Patterns are for the user's texts only: exceptions, marks, and the names of phases.
"""

import re
from dataclasses import replace
from typing import Any

from gradlens_otel.catalog import INCIDENT_INFO, RUN_FAILURE
from gradlens_otel.records import Failure, Snapshot

_PATH = re.compile(r"""(?<![^\s("'=])(?:[~.]{0,2}/|[A-Za-z]:\\|\w+://)\S*[\w/]""")
_FILE = re.compile(r"""(['"])[^'"]*[/\\][^'"]*\1|\S*[/\\]\S*|(?<![\w.-])[\w.-]+\.[A-Za-z]\w*(?::\d+)?""")
_WITHHELD = "(path withheld)"


def without_paths(snapshot: Snapshot, exception_text: bool = True) -> Snapshot:
    def redacted(text: str) -> str:
        return _PATH.sub(_WITHHELD, snapshot.redacted.get(text, ""))

    series = dict(snapshot.series)
    verdict = replace(snapshot.verdict, detail=redacted(snapshot.verdict.detail), checkpoint=None)
    incidents = tuple(
        replace(one, message=redacted(one.message), checkpoint_path=None) for one in snapshot.incidents
    )
    if INCIDENT_INFO in series:
        latest = {one.kind: one.message for one in incidents}  # for a series that has an earlier wording
        series[INCIDENT_INFO] = {
            (kind, layer, redacted(message) or latest.get(kind, "")): value
            for (kind, layer, message), value in series[INCIDENT_INFO].items()
        }
    if verdict.failure is not None:
        text = _FILE.sub(_WITHHELD, verdict.failure.message) if exception_text else ""
        failure = Failure(verdict.failure.type, text)
        verdict, series[RUN_FAILURE] = replace(verdict, failure=failure), {(failure.type, failure.message): 1}
    return replace(snapshot, series=series, incidents=incidents, verdict=verdict)


def page_without_paths(content: Any, key: str = "") -> Any:
    """The same for the page's JSON, by its `redacted`. Its arrays are base64, which may look like a path."""
    if isinstance(content, dict):
        if key == "failure":
            return content | {"message": _FILE.sub(_WITHHELD, content["message"])}
        redacted = {name: content.get("redacted", "") for name in ("message", "detail") if name in content}
        return {
            name: None if name.endswith("path") else page_without_paths(value, name)
            for name, value in (content | redacted).items()
            if name != "redacted"
        }
    if isinstance(content, list | tuple):
        return [page_without_paths(item, key) for item in content]
    if isinstance(content, str) and key in ("error_message", "message", "marks", "advice", "evidence"):
        return (_FILE if key == "error_message" else _PATH).sub(_WITHHELD, content)
    return content
