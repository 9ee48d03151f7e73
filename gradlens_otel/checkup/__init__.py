"""What `gradlens-otel doctor` looks at."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None  # for all but ok
