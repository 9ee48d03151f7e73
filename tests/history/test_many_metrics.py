"""Disk and memory follow what was logged and what is drawn, however many metrics a run has."""

import csv
import json
import shutil
import sqlite3
import struct
import tracemalloc
import zlib
from contextlib import closing

import numpy as np
import pytest

import gradlens_otel as gl
from gradlens_otel.history.store.batch import Attempt, Batch
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.tables import ABSENT, StepTable, packed, unpacked
from gradlens_otel.history.store.writer import Writer
from gradlens_otel.records import Sample
from gradlens_otel.worker.storing.recorder import PendingRows
from gradlens_otel_exporters.page import curves
from tests.history.test_store import FIXTURE

ATTEMPT = Attempt("a", 0, 1, "host", "1", "shape", 0.0, 0.0, "finished", first_step=1)
NAMES = [f"benchmark-{number}/score" for number in range(400)]


def write(folder, batches):
    folder.mkdir(exist_ok=True)
    with closing(Writer(folder / "rank-0.sqlite", 1e9, ATTEMPT, [])) as writer:
        writer.db.execute("PRAGMA synchronous = OFF")
        for batch in batches:
            writer.write(batch)
    return writer.path


def logged(steps, together, metrics_at):
    rows = PendingRows(with_layers=False)
    for start in range(1, steps + 1, together):
        rows.add([Sample(one, 1 / one, custom=metrics_at(one)) for one in range(start, start + together)])
        yield Batch(ATTEMPT, rows.take_tables())


def rarely(step):
    return None if step % 1000 else {name: step + place / 1000 for place, name in enumerate(NAMES)}


def in_turns(step):
    return {NAMES[place]: float(step) for place in np.random.default_rng(step).choice(40, 20, replace=False)}


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("steps", "together", "metrics_at"),
    [(20_000, 5000, rarely), (20_000, 50, rarely), (1500, 1, in_turns)],
    ids=["rare, in a quick loop", "rare", "in turns, in a slow loop"],
)
def test_the_file_holds_what_was_logged_and_little_more(tmp_path, steps, together, metrics_at):
    empty = write(tmp_path / "empty", []).stat().st_size
    size = write(tmp_path / "a", logged(steps, together, metrics_at)).stat().st_size
    given = [metrics_at(step) or {} for step in range(1, steps + 1)]
    assert size - empty < 2 * 8 * (2 * steps + sum(map(len, given)))
    stored = gl.open_run(tmp_path / "a").steps()
    assert stored["loss"].tolist() == [1 / step for step in range(1, steps + 1)]
    for name in NAMES[:40:13]:
        np.testing.assert_array_equal(stored[f"metric.{name}"], [one.get(name, np.nan) for one in given])


def test_rare_metrics_take_little_memory_on_the_way_in_and_in_an_export(tmp_path):
    dense = 10_000 * len(NAMES) * 8
    assert peak_bytes(lambda: write(tmp_path, logged(10_000, 2500, rarely)))[1] < dense / 4
    assert peak_bytes(lambda: gl.open_run(tmp_path).export(tmp_path / "a.csv"))[1] < dense / 4
    with (tmp_path / "a.csv").open() as file:
        header, *rows = csv.reader(file)
    place = header.index(f"metric.{NAMES[7]}")
    assert len(rows) == 10_000
    assert {row[0]: row[place] for row in rows if row[place]} == {
        str(step): f"{step}.007" for step in range(1000, 10_001, 1000)
    }


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """20,000 steps of 200 noisy metrics. The odd steps are marked, and so are three even ones."""
    steps, values = np.arange(1.0, 20_001), np.random.default_rng(0).random((202, 20_000))
    values[0], values[1:, 12_344] = 2 - steps % 2, 50
    values[0, [99, 4999, 19_999]] = 3
    table = StepTable(("mark", "loss", *(f"metric.{name}" for name in NAMES[:200])), steps, values)
    marks = [(1, 1, {"kind": "odd"}), (2, 2, {}), (3, 100, {"kind": "few"})]
    path = write(tmp_path_factory.mktemp("wide"), [Batch(ATTEMPT, [("steps", table)], marks=marks)])
    return Reader(path), table


def test_many_metrics_are_stored_once(wide):
    reader, table = wide
    assert reader.path.stat().st_size < 1.1 * table.values.nbytes


def test_the_page_keeps_only_the_columns_that_it_draws(wide):
    reader, table = wide
    assert peak_bytes(lambda: curves.curves(reader))[1] < table.values.nbytes / 3


@pytest.mark.parametrize("mark", [None, "kind=odd"])
def test_the_page_holds_a_bounded_number_of_rows_of_what_it_draws(wide, monkeypatch, mark):
    reader, table = wide
    monkeypatch.setattr(curves, "MOST_ROWS", 3000)
    found, peak = peak_bytes(lambda: curves.curves(reader, points=100, mark=mark))
    assert peak < 20_000 * 25 * 8  # the drawn columns, whole
    assert list(found) == list(table.columns[1:26])
    for name, [curve] in found.items():
        assert (curve.steps[curve.values.argmax()], len(curve.steps) > 50) == (12_345, True)
        assert curve.values.tolist() == table.column(name)[curve.steps.astype(int) - 1].tolist()
        assert mark is None or (curve.steps % 2).all()


def test_a_zoom_and_a_rare_mark_still_give_every_step(wide, monkeypatch):
    monkeypatch.setattr(curves, "MOST_ROWS", 3000)
    assert curves.curves(wide[0], (501, 2000))["loss"][0].steps.tolist() == list(range(501, 2001))
    assert curves.curves(wide[0], mark="kind=few")["loss"][0].steps.tolist() == [100, 5000, 20_000]


def with_checksum(content):
    return content + struct.pack("<I", zlib.crc32(content))


def as_the_manual_says(rows, numbers, mask):
    head = struct.pack("<QII", 0x7FF800000000AB5E, rows, len(mask))
    return with_checksum(head + struct.pack(f"<{len(numbers)}d", *numbers) + mask)


def test_a_block_with_gaps_is_as_the_manual_says_and_a_nan_is_no_gap():
    table = StepTable(("a", "b"), np.array([1.0, 2, 3]), np.array([[5, ABSENT, np.nan], [ABSENT, ABSENT, 7]]))
    blob = as_the_manual_says(3, [1, 2, 3, 5, np.nan, 7], zlib.compress(bytes([0b101_001_00])))
    for one in (blob, packed(table)):
        back = unpacked(table.columns, one)
        assert (back.steps.tolist(), back.values.tobytes()) == ([1, 2, 3], table.values.tobytes())


@pytest.mark.parametrize(
    "blob",
    [
        as_the_manual_says(2**32 - 1, [1, 5], zlib.compress(b"\x80")),
        as_the_manual_says(1, [1, 5], zlib.compress(b"\xc0")),
        as_the_manual_says(1, [1, 5], zlib.compress(b"\x80" * 10**6)),
        as_the_manual_says(1, [1, 5], b"no zlib"),
        with_checksum(struct.pack("<Q", 0x7FF800000000AB5E)),
    ],
    ids=["rows", "values", "long mask", "bad mask", "no head"],
)
def test_a_block_that_does_not_add_up_is_refused(blob):
    with pytest.raises(ValueError, match="a block"):
        unpacked(("a", "b"), blob)


def test_a_file_of_format_1_becomes_format_2_only_when_it_is_written(tmp_path):
    def version():
        with closing(sqlite3.connect(folder / "rank-0.sqlite")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    def contents():
        run = gl.open_run(folder, attempt=2)
        return json.dumps([run.steps()["loss"].tolist(), run.layers().values.tolist(), run.modules()])

    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    before = contents()
    assert version() == 1
    write(folder, logged(200, 1, in_turns))
    assert (version(), contents()) == (2, before)
