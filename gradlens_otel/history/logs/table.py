"""CSV and TSV, which covers Lightning's metrics.csv and the exports of Weights & Biases."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.numbers import is_number
from gradlens_otel.history.logs.source import LINE_LIMIT, LogError, Row, is_remark, only_remarks

HEADER_WITHIN = 100  # lines
COLUMN_LIMIT = 50_000
_SEPARATORS = (",", ";", "\t", "|", " ")
_WORD = re.compile(r"[^\W\deE]")


class DelimitedLog:
    """Finds the header and the separator, and then gives the rows."""

    def __init__(self, lines: Iterator[str], names: WantedColumns) -> None:
        head = _head(lines)
        # The csv module's own limit is lower than ours, and exports hold long cells.
        csv.field_size_limit(max(csv.field_size_limit(), LINE_LIMIT))
        self._above, self.separator = _find_header(head, names)
        self._header = _header(head[self._above], self.separator)
        self._above += 1
        if len(self._header) > COLUMN_LIMIT:
            raise LogError(f"the header has more than the limit of {COLUMN_LIMIT:,} columns.", self._above)
        self._named = max(column for column, name in enumerate(self._header, 1) if name)
        self._lines = chain(head[self._above :], lines)
        self._wanted = [(name, column) for column, name in enumerate(self._header) if name and names[name]]
        self._last = ""
        self._row_size = 0  # in characters so far; quoted cells can hold line ends
        self.cut: int | None = None  # the last line, if it has no end

    def check(self, chosen: Iterable[str]) -> None:
        for name in chosen:
            if self._header.count(name) > 1:
                raise LogError(f'more than one column is called "{name}". Rename the others.', self._above)

    def __iter__(self) -> Iterator[Row]:
        reader = csv.reader(self._feed(), delimiter=self.separator, skipinitialspace=True)
        wanted, width = self._wanted, len(self._header)
        first, end = True, self._above
        try:
            for cells in reader:
                line, end = end + 1, self._above + reader.line_num
                self._row_size = 0
                if first or len(cells) != width or cells[0][:1] not in "0123456789":
                    units = first and line <= self._above + HEADER_WITHIN
                    if self._is_no_data(cells, units) or not self._fits(cells, line, end):
                        yield line, {}
                        continue
                    first = False
                yield line, {name: cells[column] for name, column in wanted}
        except csv.Error as error:
            raise LogError(f"{error}. Is a quote left open?", end + 1) from None

    def _feed(self) -> Iterator[str]:
        spaced = self.separator == " "
        for count, line in enumerate(self._lines, self._above + 1):
            if self._row_size > LINE_LIMIT:
                raise csv.Error(f"the row is longer than the limit of {LINE_LIMIT:,} characters")
            self._last, self._row_size = line, self._row_size + len(line)
            if line[-1] != "\n":
                self.cut = count
            yield line.strip() if spaced else line

    def _is_no_data(self, cells: list[str], units: bool) -> bool:
        """An empty row, a comment, the header again after a restart, or units under the header."""
        if not "".join(cells).strip():
            return True
        if len(cells) != len(self._header) or self._last.startswith("# "):
            return is_remark(self._last)
        if units:
            return not any(map(is_number, set(cells)))
        return all(cells[column].strip(" \ufeff") == name for name, column in self._wanted)

    def _fits(self, cells: list[str], line: int, end: int) -> bool:
        width = len(self._header)
        if len(cells) > width and "".join(cells[width:]).strip():
            cause = "Do its numbers have commas in them, or did" if self.separator == "," else "Did"
            problem = f"{cause} two lines run together?"
        elif len(cells) >= self._named:
            return True
        elif end > line:
            problem = "Is a quote left open?"
        elif self.cut or only_remarks(self._lines):
            self.cut = line
            return False
        else:
            problem = "Only the last line may be cut short."
        raise LogError(f"the row has {len(cells)} cells and the header has {width}. {problem}", line)


def _head(lines: Iterator[str]) -> list[str]:
    """The lines among which the header is looked for. Of very long ones, a few must do."""
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) == HEADER_WITHIN or (size > LINE_LIMIT and len(head) > 2):
            break
    return head


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _header(line: str, separator: str) -> list[str]:
    return _cells(line.removeprefix("#"), separator)  # numpy.savetxt writes it as a comment


def _find_header(head: list[str], names: WantedColumns) -> tuple[int, str]:
    """Of the lines of words that stand just above numbers, the one that names the most figures."""
    found = []
    for separator in _SEPARATORS:
        split = (_header(line, separator)[: COLUMN_LIMIT + 1] for line in head)
        rows = [(index, cells) for index, cells in enumerate(split) if any(cells)]
        numeric = [any(map(is_number, dict.fromkeys(cells))) for _, cells in rows]
        for at, (index, cells) in enumerate(rows):
            if not _WORD.search(head[index]):
                continue
            below = next((rows[row][1] for row in range(at + 1, len(rows))[:2] if numeric[row]), None)
            if below is None and at + 1 < len(rows) and len(cells) == 1:
                continue
            if separator == " " and (below is None or len(below) != len(cells)):
                continue
            figures = {meant[0] for cell in set(cells) if (meant := names.meaning(cell))}
            if numeric[at] and len(figures) < 2:  # a column may be called 0, but a title is often a pair
                continue
            score = (len(figures), not numeric[at], below is not None, separator != " ", len(cells), -index)
            found.append((score, index, separator))
    if not found:
        raise LogError(f"found no header with column names in the first {HEADER_WITHIN} lines.")
    return max(found, key=lambda entry: entry[0])[1:]
