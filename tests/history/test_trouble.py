"""Kills, and disks that are full, read-only, hung or shared."""

import logging
import os
import shutil
import signal
import sqlite3
import threading
import time

import pytest

import gradlens_otel as gl
from gradlens_otel.diagnosis.listing import Listing
from gradlens_otel.history.store import schema
from gradlens_otel.history.store.reading import kept_open, reading
from gradlens_otel.history.store.store_thread import StoreThread
from gradlens_otel.history.store.writer import Writer
from gradlens_otel.worker.storing import feeder
from tests.history.test_store import FIXTURE
from tests.support.stored import Job, MadeUp, stored
from tests.support.tools import wait_for
from tests.support.training import mlp, python, serve
from tests.support.web import fetch

ENDLESS = """
    import time
    from tests.support.stored import Job, stored
    job = Job()
    monitor = stored(job.model, {directory!r})
    while True:
        job.train(monitor, 20)
        print(len(job.losses), time.time(), flush=True)
        time.sleep(0.02)
"""


@pytest.fixture
def quick_batches(monkeypatch):
    monkeypatch.setattr(feeder, "BATCH_SECONDS", 0.05)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def last_stored(folder):
    try:
        return gl.open_run(folder).steps()["step"].max(initial=0)
    except gl.StoreError:
        return 0


def test_a_live_run_can_be_read_and_shared_and_a_kill_loses_under_five_seconds(tmp_path, caplog):
    with python(ENDLESS.format(directory=str(tmp_path)), wait=False) as process:
        try:
            began = float(process.stdout.readline().split()[1])
            wait_for(lambda: last_stored(tmp_path / "a") > 0)
            assert gl.open_run(tmp_path / "a").state == "running"
            with stored(mlp(), tmp_path) as twin:
                twin.log(1.0)
            while time.time() < began + 7:
                gl.open_run(tmp_path / "a").steps()
        finally:
            process.send_signal(signal.SIGKILL)
            killed = time.time()
        said = [line.split() for line in process.stdout if line.endswith("\n")]
    due = max(int(step) for step, when in said if float(when) < killed - 5)
    steps = gl.open_run(tmp_path / "a").steps()["step"].tolist()
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) >= due
    assert gl.open_run(twin.directory).steps()["loss"].tolist() == [1.0]
    [warning] = warnings(caplog)
    assert f"another run is writing {tmp_path / 'a'}" in warning
    with stored(Job().model, tmp_path) as monitor:
        monitor.log(0.3, step=len(steps) + 1)
    assert [(one["state"], one["continues"]) for one in gl.open_run(tmp_path / "a").attempts] == [
        ("lost", None),
        ("finished", 1),
    ]


def test_a_write_that_was_cut_short_is_undone(tmp_path):
    made = MadeUp(tmp_path / "a")
    made.add(5000)
    made.writer.db.execute("PRAGMA cache_size = 1")
    made.writer.db.execute("BEGIN")
    made.writer.db.execute("UPDATE blocks SET data = zeroblob(length(data))")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "killed")
    made.close()
    assert (copy / "rank-0.sqlite-journal").exists()
    assert (copy / "rank-0.sqlite").read_bytes() != (tmp_path / "a" / "rank-0.sqlite").read_bytes()
    assert [row["step"] for row in Listing(copy).rows()] == [5000]
    assert len(gl.open_run(copy).steps()["step"]) == 5000


def test_a_file_that_is_kept_open_is_not_locked_between_reads(tmp_path):
    made = MadeUp(tmp_path / "a")
    made.writer.db.execute("PRAGMA busy_timeout = 0")
    seen, connections = [], set()
    with kept_open(made.writer.path):
        for _ in range(3):
            made.add(10)
            with reading(made.writer.path) as db:
                connections.add(db)
                seen += db.execute("SELECT max(last_step) FROM blocks").fetchone()
    made.close()
    assert (seen, len(connections)) == ([10, 20, 30], 1)
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        db.execute("SELECT 1")


def test_a_full_disk_costs_a_warning_and_nothing_is_lost_once_there_is_room(tmp_path):
    """The kernel itself refuses the writes, through the limit on a file's size."""
    done = python(f"""
        import resource, signal, time
        from gradlens_otel.worker.storing import feeder
        from tests.support.stored import Job, stored
        feeder.BATCH_SECONDS = 0.05
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        job = Job()
        with stored(job.model, {str(tmp_path)!r}) as monitor:
            size = (monitor.directory / "rank-0.sqlite").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            for _ in range(4):
                job.train(monitor, 200)
                time.sleep(0.4)
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            job.train(monitor, 100)
    """)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("cannot be stored") == len(done.stderr.splitlines()) == 1
    assert gl.open_run(tmp_path / "a").steps()["step"].tolist() == list(range(1, 901))


def test_a_directory_that_cannot_be_made_costs_one_warning(tmp_path, caplog, quick_batches):
    (tmp_path / "file").touch()
    job = Job()
    with serve(job.model, store=True, directory=tmp_path / "file" / "runs") as monitor:
        job.train(monitor, 20)
        time.sleep(0.5)
        assert '"unstored": true' in fetch(monitor.url + "/api/v1/page/summary")[1]
    assert (monitor.directory, monitor.get_stats()["step"]) == (None, 20)
    [warning] = warnings(caplog)
    assert "cannot be stored" in warning


def test_a_hung_disk_stops_neither_training_nor_the_endpoint_nor_closing(tmp_path, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(schema, "connect", lambda *_, **__: released.wait() and 1 / 0)
    job, wait, deadlines = Job(), StoreThread.wait, []

    def wait_briefly(thread, seconds):
        deadlines.append(time.monotonic() + max(seconds, 0))
        wait(thread, 0.1)

    monkeypatch.setattr(StoreThread, "wait", wait_briefly)
    try:
        with serve(job.model, store=True, directory=tmp_path, stall_after=0.3) as monitor:
            job.train(monitor, 20, first=500)
            assert monitor.get_stats()["loss"] == job.losses[-1]
            wait_for(lambda: "stall" in fetch(monitor.url + "/api/v1/incidents")[1])
            began = time.monotonic()
        assert max(deadlines) - began <= 5  # the disk hangs for ever
        assert sum("did not answer" in warning for warning in warnings(caplog)) == 1
    finally:
        released.set()


def test_a_reader_that_holds_its_lock_loses_nothing(tmp_path, quick_batches):
    job = Job()
    with stored(job.model, tmp_path) as monitor:
        db = sqlite3.connect(monitor.directory / "rank-0.sqlite", isolation_level=None)
        db.execute("BEGIN")
        db.execute("SELECT * FROM attempts").fetchall()
        job.train(monitor, 50)
        time.sleep(1.6)
        db.close()
        job.train(monitor, 50)
    assert gl.open_run(monitor.directory).steps()["loss"].tolist() == job.losses


def test_a_deleted_folder_comes_back(tmp_path, quick_batches):
    job = Job()
    with stored(job.model, tmp_path) as monitor:
        job.train(monitor, 10)
        wait_for(lambda: last_stored(monitor.directory) == 10)
        shutil.rmtree(monitor.directory)
        job.train(monitor, 10)
    assert gl.open_run(monitor.directory).steps()["loss"].tolist() == job.losses[10:]


def test_a_damaged_file_is_set_aside_and_a_newer_one_left_alone(tmp_path, caplog):
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "rank-0.sqlite").write_bytes(b"rubbish" * 1000)
    newer = shutil.copytree(FIXTURE, tmp_path / "newer") / "rank-0.sqlite"
    (db := sqlite3.connect(newer)).execute("PRAGMA user_version = 9")
    db.close()
    before = newer.read_bytes()
    for name in ("damaged", "newer"):
        with stored(mlp(), tmp_path, run=name) as monitor:
            monitor.log(1.0)
        assert gl.open_run(monitor.directory).steps()["loss"].tolist() == [1.0]
    assert newer.read_bytes() == before
    assert [file.read_bytes() for file in tmp_path.glob("damaged/*.damaged-*")] == [b"rubbish" * 1000]
    assert len(warnings(caplog)) == 2


def test_two_monitors_in_one_process_keep_apart(tmp_path):
    with stored(mlp(), tmp_path) as first:
        assert first.directory == tmp_path / "a"
        with stored(mlp(), tmp_path) as second:
            first.log(1.0)
            second.log(2.0)
    assert [gl.open_run(one.directory).steps()["loss"].tolist() for one in (first, second)] == [[1], [2]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_a_write_to_end(tmp_path, monkeypatch, quick_batches):
    writing, write = threading.Event(), Writer.write

    def slowly(self, batch):
        writing.set()
        time.sleep(0.05)
        writing.clear()
        write(self, batch)

    monkeypatch.setattr(Writer, "write", slowly)
    monkeypatch.setattr("gradlens_otel.history.store.store_thread._FORK_WAIT", 10)  # for a busy host
    with stored(mlp(), tmp_path) as monitor:
        monitor.log(1.0)
        writing.wait(10)
        if not (child := os.fork()):
            os._exit(writing.is_set())
        assert os.waitpid(child, 0)[1] == 0
    assert gl.open_run(monitor.directory).steps()["loss"].tolist() == [1.0]
