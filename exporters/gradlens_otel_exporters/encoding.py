"""Makes any name and any figure safe to send."""

import json
import math
from typing import SupportsFloat, SupportsIndex


def encodable(text: str) -> str:
    """A name taken from a file or the environment can hold surrogates, and one would fail a whole export."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def run_label(name: str) -> str:
    """Grafana can quote any name for PromQL but one with a backtick, so that takes its full-width form."""
    return encodable(name).replace("`", "\N{FULLWIDTH GRAVE ACCENT}")


def to_json(content: object) -> bytes:
    """Strict JSON, in which NaN and infinity are null."""
    return json.dumps(_plain(content), allow_nan=False).encode()


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, SupportsIndex):  # numpy's integers
        return int(value)
    if isinstance(value, SupportsFloat):
        return float(value) if math.isfinite(value) else None
    return value
