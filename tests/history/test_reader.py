"""What a reader makes of attempts and clocks, and that it leaves every file as it is."""

import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import gradlens_otel as gl
from gradlens_otel.history.store import reader as reader_module
from gradlens_otel.history.store.batch import Attempt, Batch
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.history.store.tables import StepTable
from gradlens_otel.history.store.writer import Writer
from gradlens_otel.records import Checkpoint
from tests.history.test_store import FIXTURE
from tests.support.stored import MadeUp

ATTEMPT = Attempt("a", 0, 1, "host", "0.1.0", "shape", 0.0, 0.0, "finished")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rank-0.sqlite"


def add_attempt(file, steps=(), incident=None, checkpoints=(), **fields):
    attempt = replace(
        ATTEMPT, first_step=min(steps, default=None), last_step=max(steps, default=None), **fields
    )
    batch = Batch(attempt, checkpoints={one.time: one for one in checkpoints})
    table = StepTable(("loss",), np.array(steps, float), np.ones((1, len(steps))))
    if steps:
        batch.tables, batch.baselines = [("steps", table)], {"step": steps[0]}
    if incident:
        batch.incidents = {1: (gl.Incident(incident, "critical", 0, 0, "It hurts.", number=1), {})}
        batch.recordings = {1: {incident: table}}
    with closing(Writer(file, 1e9, attempt, [])) as writer:
        writer.write(batch)


def test_attempts_without_a_step_give_the_state_and_lead_back_to_the_steps(file):
    add_attempt(file, [1, 2, 3], "nonfinite", [saved := Checkpoint(2, "2.pt", True, 5.0)])
    add_attempt(file, state="failed")
    add_attempt(file, incident="stall", state="failed", error_type="KeyError")
    reader = Reader(file)
    assert (reader.attempt.state, reader.attempt.error_type) == ("failed", "KeyError")
    assert [one.number for one in reader.chain] == [1, 3]
    assert (reader.not_redone("steps").steps.tolist(), reader.checkpoints()) == ([1, 2, 3], [saved])
    found = [one.incident for one in reader.incidents()]
    assert [(one.number, one.resolved_step) for one in found] == [(1, None), (2, None)]
    assert [list(reader.recording(one.number)) for one in found] == [["nonfinite"], ["stall"]]
    past = reader.past()
    assert (past.attempt.number, past.incidents, past.later.steps.tolist()) == (1, found[:1], [2, 3])

    add_attempt(file, [4], continues=1, counts_on=True)
    [(_, incident, facts)] = Reader(file).incidents()
    assert (incident.resolved_step, facts["restarted"]) == (3, True)


def test_a_stepless_attempt_after_those_of_the_first_release(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    incidents = gl.open_run(folder).incidents()
    add_attempt(folder / "rank-0.sqlite", state="failed")
    run = gl.open_run(folder)
    assert (run.state, run.steps()["step"].tolist()) == ("failed", list(range(1, 331)))
    assert (run.incidents(), len(run.modules())) == (incidents, len(gl.open_run(folder, attempt=2).modules()))


@pytest.mark.parametrize(
    ("heartbeat", "age", "state"),
    [
        (4.0, 11, "running"),
        (4.0, 13, "lost"),
        (None, 59, "running"),
        (None, 61, "lost"),
        (4.0, -30, "running"),
        (4.0, -7200, "lost"),
        (None, -7200, "lost"),
        (4.0, float("nan"), "lost"),
    ],
)
def test_a_silent_run_is_lost(file, monkeypatch, heartbeat, age, state):
    add_attempt(file, [1], state="running", updated=1e9 - age, heartbeat=heartbeat)
    monkeypatch.setattr(time, "time", lambda: 1e9)
    assert Reader(file).attempt.state == state


def test_checkpoints_are_in_the_order_of_saving_though_the_clock_went_back(file):
    first, second = Checkpoint(1, "1.pt", True, 9000.0), Checkpoint(2, "2.pt", True, 9001.0)
    third, spoilt = Checkpoint(3, "3.pt", True, 1800.0), replace(second, healthy=False)
    add_attempt(file, [1, 2], checkpoints=[first, second])
    add_attempt(file, [3], checkpoints=[third, spoilt], continues=1, counts_on=True)
    assert Reader(file).checkpoints() == [first, spoilt, third]


@pytest.fixture
def other_host(tmp_path):
    """A connection to a stored run of 5,000 steps, whose locks no reader sees."""
    made = MadeUp(tmp_path / "a")
    made.add(5000)
    made.close()
    uri = f"{made.writer.path.as_uri()}?nolock=1"
    with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as db:
        db.execute("PRAGMA cache_size = 1")
        yield db


def test_a_write_under_way_is_left_alone_and_the_store_is_copied_once(tmp_path, monkeypatch, other_host):
    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()}

    (copies := tmp_path / "copies").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(copies))
    other_host.executescript("BEGIN; UPDATE blocks SET data = zeroblob(length(data))")
    before, seen = files(), set()
    for _ in range(3):
        assert len(gl.open_run(tmp_path / "a").steps()["step"]) == 5000
        seen |= set(copies.iterdir())
    assert (files(), len(before), len(seen)) == (before, 2, 1)
    other_host.execute("ROLLBACK")
    assert len(gl.open_run(tmp_path / "a").steps()["step"]) == 5000
    assert list(copies.iterdir()) == []


def test_a_read_that_a_write_overtakes_is_done_again(tmp_path, monkeypatch, other_host):
    columns = reader_module.Columns

    def written_meanwhile(db):
        monkeypatch.setattr(reader_module, "Columns", columns)
        db.execute("SELECT * FROM blocks").fetchall()
        other_host.executescript("DELETE FROM blocks; VACUUM")
        return columns(db)

    monkeypatch.setattr(reader_module, "Columns", written_meanwhile)
    assert Reader(tmp_path / "a" / "rank-0.sqlite").parts("steps") == []
