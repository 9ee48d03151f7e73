"""Writes rows as CSV, JSON Lines or XLSX, such that users' text stays text."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path

from gradlens_otel.paths import replacing

Rows = Iterable[Sequence[object]]

_SHEET_ROWS = 1_048_575  # below the header
_FORMULAS = ("=", "+", "-", "@", "\t", "\r")  # how one starts


def write_rows(path: Path, header: Sequence[str], rows: Rows, title: str) -> None:
    """The format goes by the suffix. The file is written whole or not at all."""
    writers = {".csv": _csv, ".jsonl": _json_lines, ".ndjson": _json_lines, ".xlsx": _xlsx}
    if (write := writers.get(path.suffix.lower())) is None:
        raise ValueError(f"{path}: the name must end in .csv, .jsonl or .xlsx.")
    with replacing(path) as partial:
        write(partial, header, rows, title)


def _csv(path: Path, header: Sequence[str], rows: Rows, title: str) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        for row in chain([header], rows):
            writer.writerow(
                f"'{one}" if isinstance(one, str) and one.startswith(_FORMULAS) else one for one in row
            )


def _json_lines(path: Path, header: Sequence[str], rows: Rows, title: str) -> None:
    with path.open("w", encoding="ascii") as file:
        for row in rows:
            file.write(json.dumps(dict(zip(header, map(_spelled, row), strict=True))) + "\n")


def _xlsx(path: Path, header: Sequence[str], rows: Rows, title: str) -> None:
    try:
        import xlsxwriter
    except ImportError:
        raise ImportError("XLSX needs XlsxWriter: pip install 'gradlens-otel[xlsx]'") from None

    rest = iter(rows)
    options = {"constant_memory": True, "use_zip64": True}
    with path.open("wb") as file, xlsxwriter.Workbook(file, options) as book:
        first = list(islice(rest, 1))
        while first or not book.worksheets():
            count = len(book.worksheets())
            sheet = book.add_worksheet(f"{title} {count + 1}" if count else title)
            sheet.freeze_panes(1, 1)
            widths = [12] * len(header)
            for down, row in enumerate(chain([header], first, islice(rest, _SHEET_ROWS - 1))):
                for across, cell in enumerate(map(_spelled, row)):
                    if isinstance(cell, str):
                        sheet.write_string(down, across, cell.encode(errors="backslashreplace").decode())
                        widths[across] = max(widths[across], len(cell))
                    elif cell is not None:
                        sheet.write(down, across, cell)
            for across, width in enumerate(widths):  # `autofit` needs the whole sheet in memory
                sheet.set_column(across, across, min(width + 2, 80))
            first = list(islice(rest, 1))


def _spelled(cell: object) -> object:
    """Neither JSON nor a sheet has NaN, and an empty cell means "not measured"."""
    return str(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell
