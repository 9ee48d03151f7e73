"""CSV and TSV, which covers Lightning's metrics.csv and the exports of Weights & Biases."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from gradlens_otel.history.logs.columns import Names
from gradlens_otel.history.logs.numbers import is_number
from gradlens_otel.history.logs.source import LINE_LIMIT, LogError, Row, is_remark

HEADER_WITHIN = 100  # lines
_SEPARATORS = (",", ";", "\t", "|", " ")
_WORD = re.compile(r"[^\W\deE]")


class Table:
    """Finds the header and the separator, and then gives the rows."""

    def __init__(self, lines: Iterator[str], names: Names) -> None:
        head = list(islice(lines, HEADER_WITHIN))
        # The csv module's own limit is lower than ours, and exports hold long cells.
        csv.field_size_limit(max(csv.field_size_limit(), LINE_LIMIT))
        self._above, self.separator = _find_header(head, names)
        self._header = _header(head[self._above], self.separator)
        self._above += 1
        self._lines = chain(head[self._above :], lines)
        self._wanted = [(name, column) for column, name in enumerate(self._header) if name and names[name]]
        self._last = ""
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
                if first or len(cells) != width or cells[0][:1] not in "0123456789":
                    if self._is_no_data(cells, first) or not self._fits(cells, line, end):
                        continue
                    first = False
                yield line, {name: cells[column] for name, column in wanted}
        except csv.Error as error:
            raise LogError(f"{error}. Is a quote left open?", end + 1) from None

    def _feed(self) -> Iterator[str]:
        spaced = self.separator == " "
        for count, line in enumerate(self._lines, self._above + 1):
            self._last = line
            if line[-1] != "\n":
                self.cut = count
            yield line.strip() if spaced else line

    def _is_no_data(self, cells: list[str], first: bool) -> bool:
        """An empty row, a comment, the header again after a restart, or units under the header."""
        if not any(cell.strip() for cell in cells):
            return True
        if len(cells) != len(self._header) or self._last.startswith("# "):
            return is_remark(self._last)
        if first:
            return not any(map(is_number, cells))
        return all(cells[column].strip(" \ufeff") == name for name, column in self._wanted)

    def _fits(self, cells: list[str], line: int, end: int) -> bool:
        width = len(self._header)
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            cause = "Do its numbers have commas in them, or did" if self.separator == "," else "Did"
            problem = f"{cause} two lines run together?"
        elif len(cells) >= width or not any(self._header[len(cells) :]):
            return True
        elif end > line:
            problem = "Is a quote left open?"
        elif self.cut or all(map(is_remark, self._lines)):
            self.cut = line
            return False
        else:
            problem = "Only the last line may be cut short."
        raise LogError(f"the row has {len(cells)} cells and the header has {width}. {problem}", line)


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _header(line: str, separator: str) -> list[str]:
    return _cells(line.removeprefix("#"), separator)  # numpy.savetxt writes it as a comment


def _find_header(head: list[str], names: Names) -> tuple[int, str]:
    """Of the lines of words that stand just above numbers, the one that names the most figures."""
    found = []
    for separator in _SEPARATORS:
        rows = [(index, cells) for index, line in enumerate(head) if any(cells := _header(line, separator))]
        numeric = [any(map(is_number, cells)) for _, cells in rows]
        for at, (index, cells) in enumerate(rows):
            if not _WORD.search(head[index]):
                continue
            below = next((rows[row][1] for row in range(at + 1, len(rows))[:2] if numeric[row]), None)
            if below is None and at + 1 < len(rows) and len(cells) == 1:
                continue
            if separator == " " and (below is None or len(below) != len(cells)):
                continue
            figures = {meant[0] for cell in cells if (meant := names.meaning(cell))}
            if numeric[at] and len(figures) < 2:  # a column may be called 0, but a title is often a pair
                continue
            score = (len(figures), not numeric[at], below is not None, separator != " ", len(cells), -index)
            found.append((score, index, separator))
    if not found:
        raise LogError(f"found no header with column names in the first {HEADER_WITHIN} lines.")
    return max(found, key=lambda entry: entry[0])[1:]
