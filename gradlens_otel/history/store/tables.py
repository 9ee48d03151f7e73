"""Figures by step, as blocks of numbers."""

import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradlens_otel.records import Floats, Layers

# "Not measured" is a NaN that no computation gives, so that a NaN loss and a missing one stay apart.
_ABSENT_BITS = 0x7FF8_0000_0000_AB5E
ABSENT: float = struct.unpack("<d", struct.pack("<Q", _ABSENT_BITS))[0]
_SPARSE_HEAD = struct.Struct("<QII")  # that NaN, which no step is; the rows; the bytes of the mask

Rows = NDArray[np.intp]


def measured(values: Floats) -> NDArray[np.bool_]:
    return values.view(np.uint64) != _ABSENT_BITS  # type: ignore[no-any-return]


def nonfinite(values: Floats) -> NDArray[np.bool_]:
    return measured(values) & ~np.isfinite(values)


def middle(values: Floats) -> float | None:
    """The median of those that are finite."""
    finite = np.sort(values[np.isfinite(values)])
    return float(finite[len(finite) // 2]) if len(finite) else None


class StepTable(NamedTuple):
    """`values[c, r]` is column `c` at `steps[r]`. Rows are in the order in which they happened."""

    columns: tuple[str, ...]
    steps: Floats
    values: Floats

    def column(self, name: str) -> Floats:
        if name in self.columns:
            return self.values[self.columns.index(name)]  # type: ignore[no-any-return]
        return np.full(len(self.steps), ABSENT)

    def rows(self, chosen: Rows | NDArray[np.bool_] | slice) -> "StepTable":
        return StepTable(self.columns, self.steps[chosen], self.values[:, chosen])

    def pieces(self, rows: int) -> list["StepTable"]:
        return [self.rows(slice(start, start + rows)) for start in range(0, len(self.steps), rows)]

    def only(self, names: Iterable[str]) -> "StepTable":
        places = {name: place for place, name in enumerate(self.columns)}
        kept = tuple(name for name in names if name in places)
        if kept == self.columns:
            return self
        return StepTable(kept, self.steps, self.values[[places[name] for name in kept]])

    def without_empty_columns(self) -> "StepTable":
        used = np.count_nonzero(measured(self.values), axis=1)
        return self.only(name for name, any_value in zip(self.columns, used, strict=True) if any_value)


EMPTY = StepTable((), np.empty(0), np.empty((0, 0)))


def joined(tables: Sequence[StepTable]) -> StepTable:
    """One after the other, with the columns of all."""
    if len(tables) < 2:
        return tables[0] if tables else EMPTY
    places: dict[str, int] = {}
    by_columns: dict[int, list[int]] = {}
    for table in tables:
        if id(table.columns) not in by_columns:
            by_columns[id(table.columns)] = [places.setdefault(name, len(places)) for name in table.columns]
    steps = np.concatenate([table.steps for table in tables])
    if all(found == list(range(len(places))) for found in by_columns.values()):
        return StepTable(tuple(places), steps, np.concatenate([table.values for table in tables], axis=1))
    values, start = np.full((len(places), len(steps)), ABSENT), 0
    for table in tables:
        values[by_columns[id(table.columns)], start : start + len(table.steps)] = table.values
        start += len(table.steps)
    return StepTable(tuple(places), steps, values)


def stacked(rows: Iterable[tuple[int, Layers]]) -> StepTable:
    runs: list[tuple[tuple[str, ...], list[int], list[Floats]]] = []
    for step, (names, values) in rows:
        if not runs or (runs[-1][0] is not names and runs[-1][0] != names):
            runs.append((names, [], []))
        runs[-1][1].append(step)
        runs[-1][2].append(values)
    tables = [StepTable(names, np.array(at, float), np.array(rows, float).T) for names, at, rows in runs]
    return joined(tables)


def packed(table: StepTable) -> bytes:
    """What was not measured takes next to no room."""
    known = measured(table.values)
    if known.all():
        content = _bytes(table.steps) + _bytes(table.values)
    else:
        mask = zlib.compress(np.packbits(known).tobytes(), 1)
        head = _SPARSE_HEAD.pack(_ABSENT_BITS, len(table.steps), len(mask))
        content = b"".join((head, _bytes(table.steps), _bytes(table.values[known]), mask))
    return content + struct.pack("<I", zlib.crc32(content))


def _bytes(values: Floats) -> bytes:
    return values.astype("<f8", copy=False).tobytes()


def unpacked(columns: tuple[str, ...], blob: bytes) -> StepTable:
    content = memoryview(blob)[:-4]
    if blob[-4:] != struct.pack("<I", zlib.crc32(content)):
        raise ValueError("a block fails its checksum")
    if content[:8] != struct.pack("<Q", _ABSENT_BITS):
        numbers = np.frombuffer(content, "<f8").astype(float, copy=False).reshape(len(columns) + 1, -1)
        return StepTable(columns, numbers[0].copy(), numbers[1:])  # a view would keep every column alive
    try:
        _, rows, mask_bytes = _SPARSE_HEAD.unpack_from(content)
        numbers = np.frombuffer(content[_SPARSE_HEAD.size : -mask_bytes], "<f8").astype(float, copy=False)
        size = -(-len(columns) * rows // 8)
        mask = zlib.decompressobj().decompress(content[-mask_bytes:], size + 1)
    except (struct.error, zlib.error) as error:
        raise ValueError(f"a block cannot be unpacked: {error}") from None
    known = np.unpackbits(np.frombuffer(mask, np.uint8)).view(bool)[: len(columns) * rows]
    if len(mask) != size or len(numbers) != rows + np.count_nonzero(known):
        raise ValueError("a block does not fit its columns")
    values = np.full(len(known), ABSENT)
    values[known] = numbers[rows:]
    return StepTable(columns, numbers[:rows].copy(), values.reshape(len(columns), rows))


def extreme_rows(values: Floats, bucket: int) -> Rows:
    """Of each `bucket` rows, those with a column's least, greatest or first non-finite value; and both ends."""
    count = values.shape[1]
    if not count:
        return np.empty(0, np.intp)
    chosen = [np.array([0, count - 1])]
    whole = count - count % bucket
    for start, end, size in ((0, whole, bucket), (whole, count, count - whole)):
        if end > start:
            part = values[:, start:end].reshape(len(values), (end - start) // size, size)
            offsets = np.arange(start, end, size)
            if (finite := np.isfinite(part)).all():
                picks = [part.argmax(axis=2), part.argmin(axis=2)]
            else:
                highs, lows = np.where(finite, part, -np.inf), np.where(finite, part, np.inf)
                picks = [highs.argmax(axis=2), lows.argmin(axis=2), (measured(part) & ~finite).argmax(axis=2)]
            chosen += [(pick + offsets).ravel() for pick in picks]
    # Not np.unique, whose first call imports a module, which takes a file descriptor.
    return np.flatnonzero(np.bincount(np.concatenate(chosen)))


def layer_outline(values: Floats, bucket: int) -> Rows:
    """The same for many layers, of which each could claim a row: it follows the furthest from its usual size."""
    with np.errstate(all="ignore"):
        sizes = np.log(np.abs(values) + 1e-300)
        finite = np.isfinite(sizes)
        usual = np.where(finite, sizes, 0).sum(axis=1, keepdims=True) / finite.sum(axis=1, keepdims=True)
        away = np.where(finite, np.abs(sizes - usual), 0)
    furthest = np.where(nonfinite(values).any(axis=0), np.inf, away.max(axis=0, initial=0))
    return extreme_rows(furthest[None], bucket)
