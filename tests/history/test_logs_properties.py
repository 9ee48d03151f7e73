"""Whatever was written is read back, and whatever the bytes, the only error is a `LogError`."""

import contextlib
import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from gradlens_otel.history.logs import Log, LogError

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
NAMES = ("step", "loss", "grad_norm")
FIGURE = st.floats(width=32).map(lambda figure: figure or 0.0)  # what an event file can hold
ROWS = st.dictionaries(
    st.integers(0, 10**12), st.tuples(FIGURE, st.none() | FIGURE), min_size=1, max_size=12
).map(lambda rows: [(step, *rows[step]) for step in sorted(rows)])


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([NAMES, *rows])
    return text.getvalue()


def entries(rows):
    return [{name: one for name, one in zip(NAMES, row, strict=True) if one is not None} for row in rows]


def events(rows, folder):
    writer = EventsWriter(str(folder / "events"))
    for entry in entries(rows):
        step = entry.pop("step")
        values = [{"tag": name, "simple_value": value} for name, value in entry.items()]
        writer.write_event(Event(step=step, summary={"value": values}))
    writer.close()
    [file] = folder.glob("events*")
    content = file.read_bytes()
    file.unlink()
    return content


WRITERS = {
    "csv": lambda rows, _: table(rows).encode(),
    "quoted": lambda rows, _: table(rows, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "tabs in UTF-16": lambda rows, _: table(rows, delimiter="\t").encode("utf-16"),
    "gzip": lambda rows, _: gzip.compress(table(rows).encode(), mtime=0),
    "json lines": lambda rows, _: "".join(json.dumps(one) + "\n" for one in entries(rows)).encode(),
    "trainer state": lambda rows, _: json.dumps({"log_history": entries(rows)}, indent=2).encode(),
    "events": events,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


def read(content, folder):
    (path := folder / "log").write_bytes(content)
    return [(sample.step, sample.loss, sample.gradient_norm) for sample in Log(path)]


@pytest.mark.parametrize("form", WRITERS)
@SEEDED
@given(rows=ROWS)
def test_what_was_written_is_read_back_exactly(folder, form, rows):
    assert repr(read(WRITERS[form](rows, folder), folder)) == repr(rows)  # so that NaN equals NaN


@pytest.mark.parametrize("form", WRITERS)
@SEEDED
@given(rows=ROWS, share=st.floats(0, 1))
def test_a_file_that_was_cut_short_gives_its_first_rows_or_is_refused(folder, form, rows, share):
    content = WRITERS[form](rows, folder)
    with contextlib.suppress(LogError):
        whole = read(content[: int(share * len(content))], folder)[:-1]
        assert repr(whole) == repr(rows[: len(whole)])


SCRAP = st.binary(max_size=4) | st.sampled_from([bytes([one]) for one in b'",;\t\n\r{}[]:.-e\\\x00'])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", WRITERS)
@SEEDED
@given(
    rows=ROWS,
    harms=st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 3), SCRAP), min_size=1, max_size=4),
)
def test_a_damaged_file_gives_numbers_or_is_refused(folder, form, rows, harms):
    content = bytearray(WRITERS[form](rows, folder))
    for place, length, scrap in harms:
        start = place % (len(content) + 1)
        content[start : start + length] = scrap
    with contextlib.suppress(LogError):
        for step, *figures in read(content, folder):
            assert isinstance(step, int)
            assert all(isinstance(figure, float | None) for figure in figures)
