"""One JSON object that holds a whole history, as Keras's `history` and pandas' `to_json` give it."""

from collections.abc import Iterator
from typing import Any

from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.names import NAME_LIMIT

DOCUMENT_LIMIT = 8 * 2**20  # characters; unlike all other forms, it must be held whole


def entries_of(document: object, names: WantedColumns) -> list[Any]:
    """From its longest list of objects or of numbers that can be judged. Empty if it has none."""
    lists = dict(_lists(document, "", 3))
    nested = [one for one in lists.values() if type(one[0]) is dict and names.judges(one[0])]
    columns = {name: one for name, one in lists.items() if type(one[0]) not in (dict, list)}
    # What is logged less often cannot be placed among the steps.
    length = max((len(one) for name, one in columns.items() if names.judges([name])), default=0)
    if len(entries := max(nested, key=len, default=[])) >= length:
        return entries
    columns = {name: one for name, one in columns.items() if len(one) == length}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _lists(value: object, name: str, depth: int) -> Iterator[tuple[str, list[Any]]]:
    if type(value) is dict and len(value) > 1 and all(key.isdigit() for key in value):
        value = list(value.values())
    if type(value) is list and len(value) > 1:
        yield name, value
    elif type(value) is dict and depth and len(name) < NAME_LIMIT:
        for key, inner in value.items():
            yield from _lists(inner, f"{name}/{key}" if name not in ("", "history") else key, depth - 1)
