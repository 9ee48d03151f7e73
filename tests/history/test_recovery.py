"""Trouble that passes: the store comes back, and has lost nothing."""

import contextlib
import fcntl
import os
import shutil
import signal
import sqlite3
import threading

import pytest

import gradlens_otel as gl
from gradlens_otel import session
from gradlens_otel.history.store import rank_file, store_thread
from gradlens_otel.history.store.claim import Claim
from gradlens_otel.history.store.writer import Writer
from gradlens_otel.worker.storing import feeder
from tests.history.test_trouble import last_stored, warnings
from tests.support.stored import stored
from tests.support.tools import wait_for
from tests.support.training import mlp, python, serve, watch

FILE = "rank-0.sqlite"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(feeder, "BATCH_SECONDS", 0.05)
    monkeypatch.setattr(rank_file, "_STILL_SECONDS", 0.05)
    monkeypatch.setattr(store_thread, "_LATER", 0.3)


def log(monitor, first, last, until_stored=True):
    for step in range(first, last + 1):
        monitor.log(1 / step, step=step)
    if until_stored:
        wait_for(lambda: last_stored(monitor.directory) == last)


def contents(folder):
    run = gl.open_run(folder)
    return [one["state"] for one in run.attempts], run.steps()["step"].tolist()


def steps(first, last):
    return list(range(first, last + 1))


def read_lock(folder):
    db = sqlite3.connect(folder / FILE, isolation_level=None, check_same_thread=False)
    db.executescript("BEGIN; SELECT * FROM attempts")
    return db


def is_claimed(folder):
    try:
        Claim(folder / FILE).release()
    except BlockingIOError:
        return True
    return False


def test_closing_waits_for_a_reader_to_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "CLOSE_SECONDS", 60)
    with stored(mlp(), tmp_path) as monitor:
        log(monitor, 1, 10)
        backup = read_lock(monitor.directory)
        log(monitor, 11, 20, until_stored=False)
        threading.Timer(2.3, backup.close).start()
    assert contents(monitor.directory) == (["finished"], steps(1, 20))


def test_the_end_is_stored_after_closing_has_given_up_and_before_the_next_attempt(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "CLOSE_SECONDS", 0)
    with stored(mlp(), tmp_path) as monitor:
        log(monitor, 1, 10)
        backup = read_lock(monitor.directory)
        log(monitor, 11, 20, until_stored=False)
    monkeypatch.setattr(session, "CLOSE_SECONDS", 60)
    with stored(mlp(), tmp_path) as second:
        assert second.directory is None
        backup.close()
        wait_for(lambda: second.directory)
        log(second, 21, 30)
    assert contents(tmp_path / "a") == (["finished", "finished"], steps(1, 30))


@pytest.mark.parametrize("error", [OSError(28, "full"), MemoryError(), ImportError("too many open files")])
def test_a_passing_error_at_the_end_is_not_taken_for_damage(tmp_path, monkeypatch, error):
    errors, put = [error] * 6, Writer._put_figures

    def failing(*arguments):
        if errors:
            raise errors.pop()
        put(*arguments)

    with stored(mlp(), tmp_path) as monitor:
        log(monitor, 1, 10)
        monkeypatch.setattr(Writer, "_put_figures", failing)
        log(monitor, 11, 20, until_stored=False)
    wait_for(lambda: contents(monitor.directory) == (["finished"], steps(1, 20)))


def test_a_blocked_directory_is_not_waited_for_and_only_the_latest_runs_wait_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "CLOSE_SECONDS", 1e6)
    monkeypatch.setattr(store_thread, "_MOST_LEFT", 2)
    (blocked := tmp_path / "runs").touch()
    before = set(threading.enumerate())
    for name in "abcd":
        with stored(mlp(), blocked, run=name) as monitor:
            log(monitor, 1, 5, until_stored=False)
    wait_for(lambda: len(set(threading.enumerate()) - before) == 2)
    blocked.unlink()
    wait_for(lambda: set(threading.enumerate()) <= before)
    assert {one.name: contents(one) for one in blocked.iterdir()} == dict.fromkeys(
        "cd", (["finished"], steps(1, 5))
    )


def test_descriptors_that_run_out_cost_no_step(tmp_path):
    done = python(f"""
        import contextlib, os, resource, time
        import numpy as np
        from gradlens_otel.guard import Health
        from gradlens_otel.history.store.batch import Attempt, Batch
        from gradlens_otel.history.store.store_thread import StoreThread
        from gradlens_otel.history.store.tables import StepTable
        attempt, guard = Attempt("a", 0, 1, "host", "1", "", 0, 0, "finished"), Health().guard("store")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        keeper = StoreThread({str(tmp_path)!r}, 1e9, attempt, [], guard)
        keeper.start()
        keeper.submit(Batch(attempt, [("steps", StepTable(("loss",), np.arange(1.0, 9001), np.ones((1, 9000))))]))
        keeper.end()
        for _ in range(3):  # enough for the claim, then the file, then its journal
            errors = guard.errors
            while guard.errors == errors:
                time.sleep(0.01)
            os.close(held.pop())
        keeper.wait(30)
    """)
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "a") == (["finished"], steps(1, 9000))


def put_folder(copy, folder):
    folder.rename(folder.with_name("old"))
    copy.rename(folder)


def put_file(copy, folder):
    (copy / FILE).replace(folder / FILE)


def put_torn_file(copy, folder):
    (copy / FILE).write_bytes((copy / FILE).read_bytes()[:5000])
    put_file(copy, folder)


@pytest.mark.parametrize("put", [put_folder, put_file, put_torn_file])
@pytest.mark.parametrize("at_the_end", [False, True])
def test_a_stale_copy_in_the_stores_place_loses_nothing(tmp_path, put, at_the_end):
    with stored(mlp(), tmp_path) as monitor:
        log(monitor, 1, 10)
        copy = shutil.copytree(folder := monitor.directory, tmp_path / "copy")
        log(monitor, 11, 20)
        put(copy, folder)
        log(monitor, 21, 30, until_stored=not at_the_end)
        assert at_the_end or is_claimed(folder)
    assert contents(folder) == (["finished"], steps(1, 30))
    assert not is_claimed(folder)


def test_a_folder_that_is_replaced_during_a_write_stores_no_step_twice(tmp_path, monkeypatch):
    put = Writer._put_figures

    def replaced_meanwhile(*arguments):
        monkeypatch.setattr(Writer, "_put_figures", put)
        put(*arguments)
        shutil.rmtree(folder)
        copy.rename(folder)

    with stored(mlp(), tmp_path) as monitor:
        log(monitor, 1, 10)
        copy = shutil.copytree(folder := monitor.directory, tmp_path / "copy")
        monkeypatch.setattr(Writer, "_put_figures", replaced_meanwhile)
        log(monitor, 11, 20)
    assert contents(folder) == (["finished"], steps(1, 20))


@pytest.mark.parametrize("in_place", [False, True])
def test_another_runs_file_in_the_stores_place_is_kept(tmp_path, in_place):
    with stored(mlp(), tmp_path / "elsewhere") as other:
        log(other, 1, 7)
    with stored(mlp(), tmp_path) as first:
        log(first, 1, 5)
    with stored(mlp(), tmp_path) as monitor:
        log(monitor, 6, 10)
        (shutil.copyfile if in_place else os.replace)(other.directory / FILE, monitor.directory / FILE)
        log(monitor, 11, 20)
    assert contents(monitor.directory) == (["finished", "finished"], steps(11, 20))
    assert gl.open_run(monitor.directory, attempt=1).steps()["step"].tolist() == steps(1, 7)


def test_a_folder_that_was_moved_away_and_comes_back_keeps_its_steps(tmp_path):
    with stored(mlp(), tmp_path) as monitor:
        log(monitor, 1, 10)
        away = (folder := monitor.directory).rename(tmp_path / "away")
        log(monitor, 11, 20)
        put_folder(away, folder)
        log(monitor, 21, 30)
    assert contents(folder) == (["finished"], steps(1, 10) + steps(21, 30))


def test_a_deleted_lock_is_taken_again(tmp_path):
    with stored(mlp(), tmp_path) as monitor:
        (monitor.directory / ".rank-0.lock").unlink()
        log(monitor, 1, 10)
        wait_for(lambda: (monitor.directory / ".rank-0.lock").exists())
        assert is_claimed(monitor.directory)


def test_the_claim_outlasts_a_copy_and_excludes_the_first_releases_lock(tmp_path):
    claim = Claim(tmp_path / FILE)
    (lock := tmp_path / ".rank-0.lock").read_bytes()
    script = f"import fcntl; fcntl.lockf(open({str(lock)!r}, 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert "BlockingIOError" in python(script).stderr
    claim.release()
    with lock.open("w") as older:
        fcntl.lockf(older, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert is_claimed(tmp_path)


def test_a_kill_frees_the_claim_though_a_forked_child_lives_on(tmp_path):
    script = f"""
        import os, pathlib, time
        from gradlens_otel.history.store.claim import Claim
        claim = Claim(pathlib.Path({str(tmp_path / FILE)!r}))
        if not os.fork():
            print(os.getpid(), flush=True)
        time.sleep(300)
    """
    with python(script, wait=False) as process, contextlib.ExitStack() as ending:
        ending.callback(process.kill)
        ending.callback(os.kill, int(process.stdout.readline()), signal.SIGKILL)
        assert is_claimed(tmp_path)
        process.kill()
        process.wait()
        assert not is_claimed(tmp_path)


@pytest.fixture
def no_working_directory(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()


@pytest.mark.usefixtures("no_working_directory")
def test_relative_paths_wait_for_a_working_directory(tmp_path, caplog):
    with serve(mlp(), store=True, run="a", directory="runs", textfile="text", file_sd="targets") as monitor:
        log(monitor, 1, 10, until_stored=False)
        wait_for(lambda: sum("working directory is gone" in one for one in warnings(caplog)) == 3)
        os.chdir(tmp_path)
        wait_for(lambda: monitor.directory)
    assert contents(tmp_path / "runs" / "a") == (["finished"], steps(1, 10))
    assert len(list(tmp_path.glob("text/*.prom"))) == 1


@pytest.mark.usefixtures("no_working_directory")
@pytest.mark.parametrize("setting", ["token_file", "tls_certificate"])
def test_without_a_working_directory_nothing_is_served_unprotected(setting, caplog):
    with serve(mlp(), **{setting: "secret"}) as monitor:
        assert monitor.url is None
    assert "working directory is gone" in caplog.text


def test_a_missing_home_makes_no_folder_of_that_name(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with watch(mlp(), store=True, directory="~nobody-has-this-name/runs") as monitor:
        monitor.log(1.0)
    assert list(tmp_path.iterdir()) == []
    [warning] = warnings(caplog)
    assert "no home directory" in warning
