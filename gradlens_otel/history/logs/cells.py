"""A column's values as floats, by the decimal mark that the file shows."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, TypeAlias

from gradlens_otel.history.logs.numbers import commonest, marks_in, number
from gradlens_otel.history.logs.source import LogError, Row

Read: TypeAlias = Callable[[Any, int], float | None]  # of a value and its line


class Cells(dict[str, Read]):
    """For each name, a reader that gives None for what is no number."""

    def __init__(self, decimal: str | None) -> None:
        super().__init__()
        self._given = self._usual = decimal
        self._marks: dict[str, str | None] = {}

    def find_marks(
        self, rows: Sequence[Row], names: Collection[str], losses: Collection[str], separator: str
    ) -> None:
        if self._given:
            return
        cells = {name: [values.get(name) or "" for _, values in rows] for name in names}
        marks = {name: marks_in(cells[name]) for name in cells}
        self._usual = commonest(list(chain(*marks.values())))
        if self._usual is None and separator == ";":
            self._usual = "," if any("," in cell for name in losses for cell in cells[name]) else None
        self._marks = {name: commonest(marks[name]) for name in cells}

    def __missing__(self, name: str) -> Read:
        strict = self.strict(name)

        def read(value: Any, line: int) -> float | None:
            try:
                return None if type(value) is str and len(value) > 100 else strict(value, line)
            except LogError:
                return None

        return self.setdefault(name, read)

    def strict(self, name: str) -> Read:
        """One that raises instead."""
        mark = self._marks.get(name) or self._usual
        commas = mark == ","

        def read(value: Any, line: int) -> float | None:
            if value is None or value == "":
                return None
            try:
                if not commas:
                    if value is not True and value is not False:
                        return float(value)
                elif "." not in value:
                    return float(value.replace(",", "."))
            except (ValueError, TypeError, OverflowError):
                pass
            try:
                return number(value, mark)
            except ValueError as error:
                raise LogError(f'"{name}" is "{str(value)[:40]}", {error}', line) from None

        return read
