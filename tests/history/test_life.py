"""A reader asks the lock whether a run lives, and goes by silence only where the lock cannot tell."""

import contextlib
import shutil
import sys
import time
from dataclasses import replace

import pytest

import gradlens_otel as gl
from gradlens_otel.history.store import claim, life
from gradlens_otel.history.store.batch import Attempt, Batch
from gradlens_otel.history.store.writer import Writer
from tests.support.stored import stored
from tests.support.training import mlp, python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux knows that a free lock was its own")
NOW = 1e9
ATTEMPT = Attempt("a", 0, 1, "node", "1", "", NOW, NOW, first_step=1, last_step=9, heartbeat=4.0)


def write(folder, **fields):
    attempt = replace(ATTEMPT, **fields)
    with contextlib.closing(Writer(folder / f"rank-{attempt.rank}.sqlite", 1e9, attempt, [])) as writer:
        writer.write(Batch(attempt))
    return writer.path


@pytest.fixture
def after(monkeypatch):
    def read(folder, seconds, host="node"):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: NOW + seconds)
            patch.setattr(life, "gethostname", lambda: host)
            run = gl.open_run(folder)
            read.verdict = run.verdict
            return run.state, read.verdict.level

    return read


@contextlib.contextmanager
def held(file):
    try:
        yield (one := claim.Claim(file))
    finally:
        one.release()


@on_linux
def test_a_silent_process_is_not_lost_while_it_lives_and_is_as_soon_as_it_is_killed(tmp_path, after):
    script = f"""
        import pathlib, sys
        from gradlens_otel.history.store.claim import Claim
        print(Claim(pathlib.Path({str(write(tmp_path))!r})), flush=True)
        sys.stdin.read()
    """
    with python(script, wait=False) as process:
        assert process.stdout.readline()
        assert after(tmp_path, 1) == ("running", "healthy")
        for host in ("node", "login"):
            assert after(tmp_path, 599, host) == ("running", "unknown")
            assert "alive" in after.verdict.detail
        assert after(tmp_path, 660) == ("running", "critical")
        assert after.verdict.headline == "The run has been silent for 11 minutes"
        process.kill()
        process.wait()
    assert after(tmp_path, 1) == after(tmp_path, 1, "a container") == ("lost", "critical")


def test_where_the_lock_may_not_show_silence_is_first_a_doubt(tmp_path, after):
    (folder := tmp_path / "a").mkdir()
    with held(write(folder)):
        mounted = shutil.copytree(folder, tmp_path / "mounted")  # the same bytes, without the lock
    assert [after(mounted, seconds, "login") for seconds in (1, 13, 601)] == [
        ("running", "healthy"),
        ("running", "unknown"),
        ("lost", "critical"),
    ]
    assert [after(mounted, seconds)[0] for seconds in (1, 13)] == ["running", "lost"]


def test_one_silent_rank_is_named_and_has_as_long_as_its_stall_limit(tmp_path, after):
    write(tmp_path, world_size=2, state="finished")
    with held(write(tmp_path, world_size=2, rank=1, stall_limit=3600.0)):
        assert [after(tmp_path, seconds)[1] for seconds in (3599, 3601)] == ["unknown", "critical"]
        assert after.verdict.detail.startswith("Rank 1, on host node, has stopped writing")


def test_a_run_stores_its_stall_limit(tmp_path):
    with stored(mlp(), tmp_path, stall_after=1800) as monitor:
        monitor.log(1.0)
    assert gl.open_run(monitor.directory)._reader().attempt.stall_limit == 1800


@on_linux
@pytest.mark.parametrize("flock", [False, True])
def test_a_look_at_the_lock_neither_frees_nor_keeps_it(tmp_path, monkeypatch, flock):
    if flock:
        monkeypatch.setattr(claim, "_open_file_lock", lambda *arguments: None)
    seen = [claim.claim_on(file := tmp_path / "rank-0.sqlite")]
    for _ in range(2):
        with held(file):
            seen += [claim.claim_on(file), claim.claim_on(file)]
        seen.append(claim.claim_on(file))
    assert seen == ["none", *["held", "held", "ended"] * 2]
