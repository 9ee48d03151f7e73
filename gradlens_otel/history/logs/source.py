"""A log file's bytes and text, in pieces of bounded size."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias, cast

from gradlens_otel.bounds import encoding_of

LINE_LIMIT = 2**20  # characters in a line, or in an entry of a JSON list
IDLE_LIMIT = 1_000_000  # lines, entries or events in a row that hold no figure
# Past a first allowance, what each byte of a gzip file may stand for. A real log's digits keep it far below.
FREE_BYTES, BYTES_FOR_EACH = 32 * 2**20, 250
FREE_ROWS, ROWS_FOR_EACH = 100_000, 2
_CHUNK, _HEAD = 2**16, 4096

# Where a row is (a line, or an event's number), and those of its values that may be figures, by name.
# What is passed over is a row too, without values, so that it counts against the limits.
Row: TypeAlias = tuple[int, dict[str, Any]]

# Figures are ASCII in every 8-bit encoding, so a wrong one of those can only garble a title.
_NARROW = ("cp1252", "latin_1")
_WIDE = ("utf_16_le", "utf_16_be", *_NARROW)
_FOREIGN = {
    b"PK\x03\x04": "a workbook, a checkpoint or another zip archive. Save the log as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the log as CSV",
    b"PAR1": "a Parquet file. Save the log as CSV",
    b":W&B": "in the private format of Weights & Biases. Export the run's history as CSV",
}


class LogError(ValueError):
    """A log cannot be read, or can be read in more than one way."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class _CountedStream:
    """A pipe cannot tell its position."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream, self.count = stream, 0

    def read(self, size: int) -> bytes:
        self.count += len(piece := self._stream.read(size))
        return piece


class _Unpacked(io.RawIOBase):
    """A gzip stream that may not stand for much more than its own size."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._packed, self._size = _CountedStream(stream), 0
        self._file = gzip.GzipFile(fileobj=cast(Any, self._packed), mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._size += (size := self._file.readinto(buffer))
        self.check(self._size, FREE_BYTES, BYTES_FOR_EACH, "bytes")
        return size

    def check(self, count: int, free: int, for_each: int, what: str) -> None:
        if count > free + for_each * self._packed.count:
            limit = f"the limit of {for_each} {what} for each of its bytes"
            raise LogError(f"it unpacks to more than {limit}. If it is a log, unpack it first.")


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, unpacked if they are gzip. Nothing seeks, so a pipe will do."""
    try:
        with path.open("rb") as stream:
            packed = stream.peek(2).startswith(b"\x1f\x8b")
            yield io.BufferedReader(_Unpacked(stream)) if packed else stream
    except (OSError, EOFError, zlib.error) as error:
        raise LogError(f"cannot read it: {getattr(error, 'strerror', None) or error}.") from None


def with_values(rows: Iterable[Row], stream: io.BufferedReader) -> Iterator[Row]:
    """Leaves out the rows that have none, and refuses a stream that holds little else."""
    raw, last = stream.raw, 0
    for count, row in enumerate(rows, 1):
        if not count % 1024 and isinstance(raw, _Unpacked):
            raw.check(count, FREE_ROWS, ROWS_FOR_EACH, "rows")
        if row[1]:
            last = count
            yield row
        elif count - last > IDLE_LIMIT:
            raise LogError(f"there is no figure here, or in the limit of {IDLE_LIMIT:,} rows before.", row[0])


def chunks(stream: io.BufferedReader) -> Iterator[str]:
    """The text, with every kind of line end as a line feed."""
    head = stream.peek(_HEAD)[:_HEAD]
    for mark, what in _FOREIGN.items():
        if head.startswith(mark):
            raise LogError(f"this is {what}.")
    head = head.rstrip(b"\0")
    head = head[: len(head) - len(head) % 4]
    while not head[-1:].isascii():  # it must not end inside a character
        head = head[:-4]
    # Text that repeats itself can pass for UTF-16, which without a mark always has zeros among its figures.
    text = io.TextIOWrapper(stream, encoding_of(head, _WIDE if b"\0" in head else _NARROW), errors="replace")
    try:
        if "\0" in (first := text.read(_CHUNK))[:512].rstrip("\0"):
            raise LogError("this is neither text nor a TensorBoard event file.")
        yield first.removeprefix("\ufeff")
        yield from iter(lambda: text.read(_CHUNK), "")
    finally:
        if not stream.closed:
            text.detach()


def lines(pieces: Iterable[str]) -> Iterator[str]:
    """Each line with its end. Only a last one can lack it."""
    rest, count = "", 0
    for piece in pieces:
        *whole, rest = (rest + piece).split("\n")
        if len(whole[0] if whole else rest) > LINE_LIMIT:
            raise LogError(f"the line is longer than the limit of {LINE_LIMIT:,} characters.", count + 1)
        count += len(whole)
        yield from [line + "\n" for line in whole]
    if rest := rest.rstrip("\0\x1a"):  # what a power cut and DOS leave at the end of a file
        yield rest


def is_remark(line: str) -> bool:
    """Empty, a comment, or the fence around pasted text."""
    return line.isspace() or line.lstrip().startswith(("#", "//", "```"))


def only_remarks(rest: Iterator[str]) -> bool:
    """Whether nothing else is left, within the limit."""
    return all(map(is_remark, islice(rest, IDLE_LIMIT))) and next(rest, None) is None
