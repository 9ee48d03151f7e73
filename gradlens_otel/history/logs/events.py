"""TensorBoard event files. Their messages are decoded by the `tensorboard` extra."""

import io
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from gradlens_otel.history.logs.columns import WantedColumns
from gradlens_otel.history.logs.source import LINE_LIMIT, LogError, Row

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that
_FOOTER = 4
_LONGEST = 2**31  # that a protobuf message can be


def is_events(head: bytes) -> bool:
    return b"brain.Event:" in head[:64] and head[4:8] == bytes(4)


class EventFile:
    """Gives the scalars. Images and graphs are passed over without being held."""

    def __init__(self, stream: io.BufferedReader, names: WantedColumns, prefix: str) -> None:
        self._stream, self._names, self._prefix = stream, names, prefix
        self.cut: int | None = None

    def __iter__(self) -> Iterator[Row]:
        try:
            from google.protobuf.message import DecodeError
            from tensorboard.compat.proto.event_pb2 import Event
        except ImportError:
            raise LogError("event files need an extra: pip install 'gradlens-otel[tensorboard]'") from None
        names, parse = self._names, Event.FromString
        stepped = names["step"]
        for count, record in self._records():
            try:
                event = parse(record)
            except DecodeError:
                raise LogError("the event is damaged.", count) from None
            for value in (values := event.summary.value):
                scalar = value.simple_value or _scalar(value)
                if scalar is not None and names[tag := self._prefix + value.tag]:
                    yield count, {"step": event.step, tag: scalar} if stepped else {tag: scalar}
                else:
                    yield count, {}
            if not values:
                yield count, {}

    def _records(self) -> Iterator[tuple[int, bytes]]:
        read, count = self._stream.read, 0
        while header := read(_HEADER.size):
            count += 1
            if len(header) < _HEADER.size or not any(header):
                self.cut = count
                return
            if (length := _length(header)) is None or length > _LONGEST:
                raise LogError("the event's length is damaged.", count)
            if length > LINE_LIMIT:
                left = length + _FOOTER
                while left and (skipped := len(read(min(left, LINE_LIMIT)))):
                    left -= skipped
            elif not (left := length + _FOOTER - len(record := read(length + _FOOTER))):
                yield count, record[:length]
            if left:
                self.cut = count


@lru_cache(maxsize=1024)
def _length(header: bytes) -> int | None:
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    length, checksum = _HEADER.unpack(header)
    return int(length) if masked_crc32c(header[:8]) == checksum else None


def _scalar(value: Any) -> float | None:
    kind = value.WhichOneof("value")
    if kind != "tensor":
        return 0.0 if kind == "simple_value" else None
    if len(plain := value.tensor.float_val or value.tensor.double_val) == 1:
        return float(plain[0])
    if any(side.size != 1 for side in value.tensor.tensor_shape.dim):
        return None  # a histogram; one value with a huge shape would be repeated to fill it
    from tensorboard.util.tensor_util import make_ndarray

    try:
        return float(make_ndarray(value.tensor).item())
    except (TypeError, ValueError, KeyError):
        return None  # text
