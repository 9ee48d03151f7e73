"""From a log in any format to samples."""

import io
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

from gradlens_otel.history.logs.chart import runs_of
from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.console import Console
from gradlens_otel.history.logs.entries import Entries, is_json
from gradlens_otel.history.logs.events import EventFile, is_events
from gradlens_otel.history.logs.header import find_header, first_lines
from gradlens_otel.history.logs.names import Figure, is_held_out, words
from gradlens_otel.history.logs.numbers import is_number
from gradlens_otel.history.logs.run import LoggedRun
from gradlens_otel.history.logs.source import LogError, Row, chunks, lines, opened, with_values
from gradlens_otel.history.logs.table import DelimitedLog
from gradlens_otel.records import Sample

_LOOK_AHEAD = 1000  # rows from which the columns and the decimal mark are told
_LOOK_AHEAD_BYTES, _CELL_BYTES = 32 * 2**20, 100
_Source: TypeAlias = DelimitedLog | Entries | EventFile | Console


class Log:
    """Iterate it once, for a sample a step. The format is told from the content, and the file is streamed.

    `metrics` are names to read whatever they are. Raises `LogError` for a file that cannot be read, or can be
    read in more than one way.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[Figure, str] = MappingProxyType({}),
        decimal: str | None = None,
        metrics: Collection[str] = (),
    ) -> None:
        self.path = path
        self.unit = "line"  # what an error's number counts
        self.cut: int | None = None  # the last line, if it was cut short and left out
        self.recognised = False  # as a training log, though it may be refused
        self._names = WantedColumns(columns, metrics)
        self._decimal = decimal

    def __iter__(self) -> Iterator[Sample]:
        return (sample for _, sample in self.by_run())

    def by_run(self) -> Iterator[tuple[LoggedRun, Sample]]:
        """A chart may hold several runs, whose samples take turns."""
        with opened(self.path) as stream:
            source = self._source(stream)
            rows = with_values(source, stream)
            try:
                ahead = self._look_ahead(rows)
            finally:
                self.recognised |= isinstance(source, Entries) and source.recognised
            runs = self._runs(source, ahead)
            for line, values in chain(ahead, rows):
                cut = line == source.cut
                try:
                    for run, own in runs:
                        for sample in run.add(line, values if own is None else _renamed(values, own), cut):
                            yield run, sample
                except LogError:
                    if not cut:
                        raise
                    break
                if cut:
                    source.cut = None  # it only lacks its line end
            self.cut = source.cut
            for run, _ in runs:
                yield from ((run, sample) for sample in run.end())
        self._names.check()
        if not any(run.judged for run, _ in runs):
            raise LogError("no row has a loss, a gradient norm or a reward.")

    def _source(self, stream: io.BufferedReader) -> _Source:
        names = self._names
        if is_events(stream.peek(64)):
            self.unit = "event"
            # Keras and `add_scalars` give both losses one tag, and tell them apart by folder.
            folder = self.path.absolute().parent.name
            rest = [word for word in words(folder) if word not in ("loss", "losses")]
            held_out = len(rest) == 1 and is_held_out(folder) and "loss" not in names.given
            return EventFile(stream, names, "val/" * held_out)
        pieces = chunks(stream)
        start = next(pieces, "")
        if not start.strip():
            raise LogError("the file is empty.")
        if is_json(start):
            return Entries(start, pieces, names)
        head = first_lines(rest_of := lines(chain([start], pieces)))
        header = find_header(head, names, self.path.name)
        if header is None or not names.judges(header.names):
            return Console(chain(head, rest_of), names, header)
        self.recognised = True
        return DelimitedLog(header, chain(head[header.line :], rest_of), names)

    def _look_ahead(self, rows: Iterator[Row]) -> list[Row]:
        ahead, size, names = [], 0, self._names
        numbers: set[str] = set()
        for row in rows:
            ahead.append(row)
            if not names.judges(numbers):
                numbers |= {name for name in row[1].keys() & names.candidates if is_number(str(row[1][name]))}
                self.recognised |= names.judges(numbers)
            size += sum(_CELL_BYTES + len(name) + len(str(value)) for name, value in row[1].items())
            if len(ahead) == _LOOK_AHEAD or size > _LOOK_AHEAD_BYTES:
                break
        self.recognised = names.judges(numbers)  # a table of settings may have "mse" for its loss
        return ahead

    def _runs(self, source: _Source, ahead: list[Row]) -> list[tuple[LoggedRun, dict[str, str] | None]]:
        names, separator = self._names, None
        if isinstance(source, DelimitedLog):
            names.check()
            separator = source.header.separator
            runs: list[tuple[LoggedRun, dict[str, str] | None]] = []
            given = {figure: name.rpartition(" - ")[2] for figure, name in names.given.items()}
            for name, own in runs_of(source.header.names, names).items():
                run = LoggedRun(name, WantedColumns(given, names.metrics), self._decimal)
                own = {column: name for column, name in own.items() if names[column] and run.names[name]}
                run.prepare([(line, _renamed(values, own)) for line, values in ahead], separator)
                runs.append((run, own))
            if runs:
                source.check(column for _, own in runs for column in own or ())
                return runs
        run = LoggedRun(None, names, self._decimal)
        run.prepare(ahead, separator)
        if isinstance(source, DelimitedLog):
            source.check([run.columns.get("loss", ""), run.columns.get("grad-norm", ""), *run.parts])
        return [(run, None)]


def _renamed(values: dict[str, Any], own: dict[str, str]) -> dict[str, Any]:
    return {figure: values[column] for column, figure in own.items() if values[column]}
