"""From a log in any format to samples."""

import io
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import Any, get_args

from gradlens_otel.history.logs.columns import Figure, WantedColumns, is_held_out, words
from gradlens_otel.history.logs.entries import Entries, is_json
from gradlens_otel.history.logs.events import Events, is_events
from gradlens_otel.history.logs.numbers import decimal_mark, number
from gradlens_otel.history.logs.source import LogError, Row, chunks, lines, opened, with_values
from gradlens_otel.history.logs.table import DelimitedLog
from gradlens_otel.records import Sample

_LOOK_AHEAD = 1000  # rows from which the columns and the decimal mark are told
_LOOK_AHEAD_BYTES, _CELL_BYTES = 32 * 2**20, 100
_MEASURED: tuple[Figure, ...] = ("step", "loss", "grad-norm", "lr", "step-time")


class Log:
    """Iterate it once, for a sample a step. The format is told from the content, and the file is streamed.

    Raises `LogError` for a file that cannot be read, or can be read in more than one way.
    """

    def __init__(
        self, path: Path, columns: Mapping[Figure, str] = MappingProxyType({}), decimal: str | None = None
    ) -> None:
        self.path = path
        self.columns: dict[Figure, str] = {}
        self.unit = "line"  # what an error's number counts
        self.cut: int | None = None  # the last line, if it was cut short and left out
        self._loss_named = "loss" in columns
        self._names = WantedColumns(columns)
        self._decimal = decimal
        self._marks: dict[str, str | None] = {}

    def __iter__(self) -> Iterator[Sample]:
        with opened(self.path) as stream:
            source = self._source(stream)
            rows = with_values(source, stream)
            ahead = _look_ahead(rows)
            self._choose(ahead)
            if isinstance(source, DelimitedLog):
                self._names.check(self.columns)
                source.check(self.columns.values())
                self._find_marks(ahead, source.separator)
            self._check_order(ahead)
            judged = False
            for sample in self._samples(chain(ahead, rows), source):
                judged = judged or sample.loss is not None or sample.gradient_norm is not None
                yield sample
        self._names.check(self.columns)
        if not judged:
            raise LogError("no row has a training loss or a gradient norm.")

    def _source(self, stream: io.BufferedReader) -> DelimitedLog | Entries | Events:
        if is_events(stream.peek(64)):
            self.unit = "event"
            # Keras and `add_scalars` give both losses one tag, and tell them apart by folder.
            folder = self.path.absolute().parent.name
            rest = [word for word in words(folder) if word not in ("loss", "losses")]
            if len(rest) == 1 and is_held_out(folder) and not self._loss_named:
                raise LogError(
                    f'the folder "{folder}" suggests validation. To judge it even so, give --loss.'
                )
            return Events(stream, self._names)
        pieces = chunks(stream)
        head = next(pieces, "")
        if not head.strip():
            raise LogError("the file is empty.")
        if is_json(head):
            return Entries(head, pieces, self._names)
        return DelimitedLog(lines(chain([head], pieces)), self._names)

    def _choose(self, rows: list[Row]) -> None:
        for figure in get_args(Figure):
            if figure not in self.columns and (name := self._names.choose(figure, rows)) is not None:
                self.columns[figure] = name

    def _find_marks(self, rows: list[Row], separator: str) -> None:
        cells = {name: [values[name] for _, values in rows] for name in self.columns.values()}
        usual = decimal_mark(chain(*cells.values()))
        if usual is None and separator == ";":
            losses = cells.get(self.columns.get("loss", ""), ())
            usual = "," if any("," in cell for cell in losses) else None
        self._marks = {name: self._decimal or decimal_mark(cells[name]) or usual for name in cells}

    def _check_order(self, rows: list[Row]) -> None:
        name = self.columns.get("step")
        if name is None or len(rows) < 4:
            return
        read = self._reader(name)
        steps = [step for line, values in rows[:-1] if (step := read(values.get(name), line)) is not None]
        if len(set(steps)) > 2 and steps == sorted(steps, reverse=True):
            raise LogError(f'"{name}" runs backwards. Sort the rows, oldest first.', rows[1][0])

    def _reader(self, name: str) -> Callable[[Any, int], float | None]:
        mark = self._marks.get(name, self._decimal)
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

    def _samples(self, rows: Iterator[Row], source: DelimitedLog | Entries | Events) -> Iterator[Sample]:
        """Rows of one step that hold different figures are one sample."""
        held: Sample | None = None
        step, known, candidates = 0, -1, self._names.candidates
        for line, values in rows:
            if len(candidates) != known:  # JSON and events can bring a new name at any time
                known = len(candidates)
                self._choose([(line, values)])
                names = [self.columns.get(figure, "") for figure in _MEASURED]
                step_name, loss_name, norm_name, rate_name, time_name = names
                read_step, read_loss, read_norm, read_rate, read_time = map(self._reader, names)
                split, per_second = self.columns.get("split"), 1000 if "ms" in words(time_name) else 1
            get = values.get
            if split and isinstance(part := get(split), str) and is_held_out(part[:40]):
                continue
            try:
                loss, norm = read_loss(get(loss_name), line), read_norm(get(norm_name), line)
                rate, seconds = read_rate(get(rate_name), line), read_time(get(time_name), line)
                if loss is None and norm is None and rate is None and seconds is None:
                    continue
                if not step_name:
                    step += 1
                elif (given := read_step(get(step_name), line)) is not None:
                    if not (math.isfinite(given) and given.is_integer()):
                        raise LogError(f'"{step_name}" is {given}, which is not a whole number.', line)
                    if abs(given) > 2**63:
                        raise LogError(f'"{step_name}" is {given}, which is too large for a step.', line)
                    if given < step and line == source.cut:
                        raise LogError("cut short")
                    step = int(given)
            except LogError:
                if line != source.cut:
                    raise
                break
            if line == source.cut:
                source.cut = None  # it only lacks its line end
            sample = Sample(step, loss, norm, rate, seconds and seconds / per_second)
            if held is not None:
                if held.step == step and _merged(held, sample):
                    continue
                yield held
            held = sample
        self.cut = source.cut
        if held is not None:
            yield held


def _look_ahead(rows: Iterator[Row]) -> list[Row]:
    ahead, size = [], 0
    for row in rows:
        ahead.append(row)
        size += sum(_CELL_BYTES + len(name) + len(str(value)) for name, value in row[1].items())
        if len(ahead) == _LOOK_AHEAD or size > _LOOK_AHEAD_BYTES:
            break
    return ahead


def _merged(held: Sample, new: Sample) -> bool:
    if new.loss is not None:
        if held.loss is not None:
            return False
        held.loss = new.loss
    if new.gradient_norm is not None:
        if held.gradient_norm is not None and new.loss is None:
            return False
        held.gradient_norm = new.gradient_norm
    if new.learning_rate is not None:
        held.learning_rate = new.learning_rate
    if new.step_seconds is not None:
        held.step_seconds = new.step_seconds
    return True
