"""Logs that would take time or memory out of all proportion to their size."""

import gzip
import struct
import tracemalloc

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from gradlens_otel.history.logs import LINE_LIMIT, Log, LogError, source

TABLE, LINES = b"step,loss\n1,2\n", b'{"loss": 2}\n'


def record(content, length=None):
    size = struct.pack("<Q", length or len(content))
    return size + struct.pack("<I", masked_crc32c(size)) + content + bytes(4)


def event(**value):
    return record(Event(summary={"value": [value]}).SerializeToString())


EVENTS = record(Event(file_version="brain.Event:2").SerializeToString()) + event(tag="loss", simple_value=2)


@pytest.fixture
def losses(tmp_path):
    def read(content):
        (tmp_path / "log").write_bytes(content)
        return [sample.loss for sample in Log(tmp_path / "log")]

    return read


@pytest.fixture
def peak():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


IDLE = {
    "blank lines": (TABLE, b"\n"),
    "comments": (LINES, b"# waiting\n"),
    "lists": (LINES, b'{"sizes": [1, 2]}\n'),
    "a list": (b'[{"loss": 2}', b",{}"),
    "empty events": (EVENTS, record(b"")),
    "histograms": (EVENTS, event(tag="weights", histo={"num": 1})),
}


@pytest.mark.parametrize("kind", IDLE)
def test_a_long_stretch_without_a_figure_is_refused(losses, monkeypatch, kind):
    monkeypatch.setattr(source, "IDLE_LIMIT", 1000)
    head, filler = IDLE[kind]
    assert losses(head + filler * 990) == [2]
    with pytest.raises(LogError, match="limit of 1,000 rows"):
        losses(head + filler * 1010)


@pytest.mark.parametrize("content", [TABLE + b"2\n", LINES + b"{\n"], ids=["table", "json"])
def test_the_look_past_a_short_line_has_that_limit_too(losses, monkeypatch, content):
    monkeypatch.setattr(source, "IDLE_LIMIT", 1000)
    assert losses(content + b"\n" * 990) == [2]
    with pytest.raises(LogError):
        losses(content + b"\n" * 1010)


@pytest.mark.parametrize(
    ("filler", "what"),
    [(b"\n" * 999 + b"1,2\n", "2 rows"), (b"1,2\n", "2 rows"), (b" " * 99_999 + b"\n", "250 bytes")],
    ids=["blank lines", "one row", "spaces"],
)
def test_a_gzip_that_stands_for_too_much_is_refused(losses, monkeypatch, filler, what):
    monkeypatch.setattr(source, "FREE_ROWS", 1000)
    member = gzip.compress(filler * (2**20 // len(filler)))
    with pytest.raises(LogError, match=f"limit of {what} for each of its bytes"):
        losses(gzip.compress(TABLE) + member * 200)


def test_a_dull_and_sparse_log_needs_no_allowance(losses, monkeypatch):
    monkeypatch.setattr(source, "FREE_ROWS", 0)
    monkeypatch.setattr(source, "FREE_BYTES", 0)
    text = "step,loss" + ",other" * 300 + "\n" + "".join(f"{step},2{',' * 300}\n\n" for step in range(20_000))
    assert losses(gzip.compress(text.encode())) == [2] * 20_000


REFUSED = {
    "columns": (b"step,loss" + b",a" * 50_000 + b"\n" + b"1," * 50_001 + b"1\n", "50,000 columns"),
    "quoted line ends": (TABLE + b"2," + b'"\n",' * LINE_LIMIT, "row is longer than the limit"),
    "gap in a list": (b'[{"loss": 2},' + b" " * 3 * LINE_LIMIT + b'{"loss": 2}]', "limit"),
    "long cell": (TABLE + b'2,"tensor(' + b", a=" * 200_000 + b'"\n3,2\n', "not a number"),
    "step": (TABLE + b"1e300,2\n3,2\n", "too large for a step"),
    "event's length": (EVENTS + record(b"", 2**60), "length is damaged"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_is_past_a_limit_is_refused_briefly(losses, kind):
    content, words = REFUSED[kind]
    with pytest.raises(LogError, match=words) as raised:
        losses(content)
    assert len(str(raised.value)) < 200


def test_a_tensor_is_not_filled_out_to_its_shape(losses, peak):
    tensor = {"dtype": "DT_INT32", "int_val": [1], "tensor_shape": {"dim": [{"size": 10**8}]}}
    assert losses(EVENTS + event(tag="loss", tensor=tensor)) == [2]
    assert peak() < 50e6


def test_long_rows_are_not_all_held_to_choose_the_columns(tmp_path, peak):
    with (tmp_path / "log").open("w") as file:
        file.writelines(["loss,type\n", *["2," + "x" * 500_000 + "\n"] * 200])
    assert sum(1 for _ in Log(tmp_path / "log")) == 200
    assert peak() < 50e6
