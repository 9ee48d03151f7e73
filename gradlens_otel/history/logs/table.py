"""CSV and TSV, which covers Lightning's metrics.csv and the exports of Weights & Biases."""

import csv
from collections.abc import Iterable, Iterator

from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.header import COLUMN_LIMIT, HEADER_WITHIN, Header
from gradlens_otel.history.logs.numbers import is_number
from gradlens_otel.history.logs.source import LINE_LIMIT, LogError, Row, is_remark, only_remarks


class DelimitedLog:
    """Gives the rows below a header."""

    def __init__(self, header: Header, lines: Iterator[str], names: WantedColumns) -> None:
        self.header, self._lines = header, lines
        self._above, self.separator, self._header = header
        if len(self._header) > COLUMN_LIMIT:
            raise LogError(f"the header has more than the limit of {COLUMN_LIMIT:,} columns.", self._above)
        self._named = max(column for column, name in enumerate(self._header, 1) if name)
        self._wanted = [(name, column) for column, name in enumerate(self._header) if name and names[name]]
        self._last = ""
        self._row_size = 0  # in characters so far; quoted cells can hold line ends
        self.cut: int | None = None  # the last line, if it has no end

    def check(self, chosen: Iterable[str]) -> None:
        for name in chosen:
            if name and self._header.count(name) > 1:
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
        return all(cells[column].strip(" \ufeff") == name for name, column in self._wanted if name != "index")

    def _fits(self, cells: list[str], line: int, end: int) -> bool:
        width = len(self._header)
        if len(cells) > width and "".join(cells[width:]).strip():
            cause = "Do its numbers have commas in them, or did" if self.separator == "," else "Did"
            problem = f"{cause} two lines run together, or was a run with more columns appended?"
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
