"""A program's failure is seen however it leaves, and is told without its secrets."""

import signal

import pytest

import gradlens_otel as gl
from gradlens_otel.failures import failure_of
from tests.support.training import mlp, python, train, watch

SCRIPT = """
import os, signal, sys, threading, time
from tests.support.training import mlp, train, watch
monitor = watch(model := mlp(), store=True, directory={folder!r}, run="a")
train(model, monitor, 30)
{ending}
"""
CAUGHT = "try: open('s3://me:hunter22@host/x')\nexcept OSError: "
GRACEFUL = """
monitor.close()
signal.signal(signal.SIGTERM, lambda *_: None)
monitor = watch(model, store=True, directory=monitor.directory.parent, run="a")
train(model, monitor, 30)
signal.raise_signal(signal.SIGTERM)
"""
TWICE = """
close = monitor._session.worker.store_last
monitor._session.worker.store_last = lambda: (signal.raise_signal(signal.SIGTERM), time.sleep(0.2), close())
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("ending", "status", "state", "level", "error"),
    [
        (CAUGHT + "sys.exit(1)", 1, "failed", "critical", "FileNotFoundError"),
        ("del monitor; exit(2)", 2, "failed", "critical", "SystemExit"),
        ("try: sys.exit(1)\nexcept SystemExit: pass", 0, "finished", "healthy", None),
        ("raise SystemExit(3)", 3, "finished", "unknown", None),
        (GRACEFUL + "open('/no/such/folder/last.pt', 'w')", 1, "failed", "critical", "FileNotFoundError"),
        (GRACEFUL + "raise RuntimeError('told to stop')", 1, "stopped", "unknown", None),
        (TWICE, -signal.SIGTERM, "stopped", "healthy", None),
    ],
)
def test_the_end_of_a_program_that_never_closes_its_monitor(tmp_path, ending, status, state, level, error):
    assert python(SCRIPT.format(folder=str(tmp_path), ending=ending)).returncode == status
    run = gl.open_run(tmp_path / "a")
    verdict = run.explain().verdict
    assert (run.state, verdict.level, verdict.failure and verdict.failure.type) == (state, level, error)
    assert not any(b"hunter22" in file.read_bytes() for file in (tmp_path / "a").iterdir())


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("could not reach postgres://me:SECRET99@db.example/runs", "db.example/runs"),
        ("403 for https://bucket.example/shard-7.tar?X-Amz-Signature=SECRET99&e=1", "shard-7.tar"),
        ("403 for https://a.example/b?sv=1&sig=SECRET99", "a.example/b"),
        ("redis://:SEC/RET99SECRET99@cache:6379/0 refused", "cache:6379/0 refused"),
        ("headers {'Authorization': 'Bearer SECRET99SECRET99SECRET99'}", "Authorization"),
        ("bad config {'api_key': 'SECRET99', 'lr': 0.1}", "'lr': 0.1"),
        ("POST https://hooks.slack.com/services/T1/B2/SECRET99 failed", "failed"),
        ("Command '['fetch', '--token', 'SECRET99', '--epochs', '3']' returned 1", "'--epochs', '3'"),
        ("curl -u me:SECRET99 a.example", "a.example"),
        ("no route to me:SECRET99@db.example:5432", "db.example:5432"),
        ("Authorization: Bearer SECRET99", "Bearer"),
        ("x" * 270 + " https://me:" + "SECRET99" * 9 + "@host", "https://"),
    ],
)
def test_secrets_leave_a_message(text, kept):
    message = failure_of(OSError(text)).message
    assert "SECRET" not in message
    assert kept in message


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=1048576 is too many",
        "no image a/b:1@sha256:0f",
        "git@host.example:a/b",
        "shape [2, 3] @ [4, 5]",
        "GET http://host:8080/a/b gave 500",
    ],
)
def test_a_plain_message_stays_whole(text):
    assert failure_of(ValueError(text)).message == text


def test_a_secret_that_an_older_release_stored_stays_in_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr("gradlens_otel.failures.without_secrets", str)
    with pytest.raises(OSError, match="hunter22"), watch(mlp(), store=True, directory=tmp_path, run="a"):
        raise OSError("s3://me:hunter22@host/x")
    assert any(b"hunter22" in file.read_bytes() for file in (tmp_path / "a").iterdir())
    assert gl.open_run(tmp_path / "a").verdict.failure.message == "s3://***@host/x"


def test_a_checkpoints_address_loses_its_signature(tmp_path):
    with watch(model := mlp(), store=True, directory=tmp_path, run="a") as monitor:
        train(model, monitor, 3)
        monitor.checkpoint("https://me:hunter22@host/step-3?X-Amz-Signature=hunter22")
    assert [one.path for one in gl.open_run(tmp_path / "a").checkpoints()] == ["https://***@host/step-3?***"]


def test_dropped_steps_leave_the_verdict_unknown():
    with watch(mlp()) as monitor:
        with monitor._session.worker._lock:
            for _ in range(1100):
                monitor.log(1.0)
        verdict = monitor.explain().verdict
    assert verdict.level == "unknown"
    assert "76 of the steps" in verdict.detail


@pytest.mark.extended
@pytest.mark.parametrize(("status", "level"), [(0, "healthy"), (1, "critical")])
def test_the_status_that_main_returns_is_seen(tmp_path, status, level):
    python(f"""
        import sys
        from tests.support.training import mlp, train, watch
        def main():
            train(model := mlp(), watch(model, store=True, directory={str(tmp_path)!r}, run="a"), 30)
            return {status}
        sys.exit(main())
    """)
    assert gl.open_run(tmp_path / "a").verdict.level == level
