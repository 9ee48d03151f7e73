"""A table's header and separator."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.numbers import is_number
from gradlens_otel.history.logs.printed import states_a_figure
from gradlens_otel.history.logs.source import LINE_LIMIT

HEADER_WITHIN = 100  # lines
COLUMN_LIMIT = 50_000
_SEPARATORS = (",", ";", "\t", "|", " ")
_WORD = re.compile(r"[^\W\deE]")
_NUMBER = r"(?:[-+]?[\d.]+(?:e[-+]?\d+)?|nan|-?inf)"
# Files without a header, whose figure is in their name. The last is MLflow's.
_BARE = (
    (re.compile(_NUMBER), ";", ["{}"]),
    (re.compile(rf"\d+,\s*{_NUMBER}"), ",", ["step", "{}"]),
    (re.compile(rf"\d{{13}} {_NUMBER} \d+"), " ", ["timestamp", "{}", "step"]),
)


class Header(NamedTuple):
    line: int  # 0 if there is none in the file
    separator: str
    names: list[str]


def first_lines(lines: Iterator[str]) -> list[str]:
    """The lines among which the header is looked for. Of very long ones, a few must do."""
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) == HEADER_WITHIN or (size > LINE_LIMIT and len(head) > 2):
            break
    return head


def find_header(head: list[str], names: WantedColumns, file: str) -> Header | None:
    # The csv module's own limit is lower than ours, and exports hold long cells.
    csv.field_size_limit(max(csv.field_size_limit(), LINE_LIMIT))
    tag = re.sub(r".*[-_]tag[-_]|( ?\(\d+\))?(\.(csv|tsv|txt|log|gz))*$", "", file)
    for pattern, separator, columns in _BARE if names.judges([tag]) else ():
        if all(pattern.fullmatch(line.strip().lower()) for line in head if line.strip()):
            return Header(0, separator, [name.format(tag) for name in columns])
    if (header := _best(head, names)) is None:
        return None
    found = header.names
    if found == ["Wall time", "Step", "Value"] and not names.judges(found):  # TensorBoard's export
        found[2] = tag if names.judges([tag]) else "Value"
    elif found[:3] == ["r", "l", "t"] and not names.judges(found):  # stable-baselines3's monitor.csv
        found[:2] = ["episode_reward", "episode_length"]
    elif not found[0] and header.separator != "|" and "index" not in found:  # as pandas writes it
        found[0] = "index"
    return header


def _cells(line: str, separator: str) -> list[str]:
    line = line.removeprefix("#")  # numpy.savetxt writes the header as a comment
    line = line.strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _best(head: list[str], names: WantedColumns) -> Header | None:
    """Of the lines of words that stand just above numbers, the one that names the most figures."""
    found = []
    wordy = [_WORD.search(line) and not states_a_figure(line) for line in head]
    for separator in _SEPARATORS:
        split = (_cells(line, separator)[: COLUMN_LIMIT + 1] for line in head)
        rows = [(index, cells) for index, cells in enumerate(split) if any(cells)]
        numeric = [any(map(is_number, dict.fromkeys(cells))) for _, cells in rows]
        for at, (index, cells) in enumerate(rows):
            if not wordy[index]:
                continue
            after = next((row for row in range(at + 1, len(rows))[:2] if numeric[row]), None)
            if after is None and (len(rows) > 1 if len(cells) == 1 else at + 1 < len(rows)):
                continue
            below = [] if after is None else rows[after][1]
            if separator == " " and (len(below) != len(cells) or 2 * sum(map(is_number, below)) < len(cells)):
                continue
            roles = {meant[0] for cell in set(cells) if (meant := names.meaning(cell))}
            if numeric[at] and (len(roles) < 2 or separator == " "):
                continue  # a column may be called 0, but a title is often a pair
            score = (len(roles), not numeric[at], bool(below), separator != " ", len(cells), -index)
            found.append((score, Header(index + 1, separator, cells)))
    return max(found, key=lambda entry: entry[0])[1] if found else None
