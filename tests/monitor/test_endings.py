"""How a run's end reads on the last scrape, in real processes."""

import contextlib
import signal

import pytest

from tests.support.tools import wait_for
from tests.support.training import python
from tests.support.web import Scrape, scrape

SCRIPT = """
import signal, sys, torch, gradlens_otel as gl
def loop():
    print(monitor.url, flush=True)
    sys.stdin.readline()
    {ending}
{setup}
monitor = gl.watch(torch.nn.Linear(1, 1), port=0, store=False, linger=30, handle_sigterm={sigterm})
{use}
"""
WITH, BARE, FINALLY = "with monitor: loop()", "loop()", "try: loop()\nfinally: monitor.close()"
TERMINATE = "signal.raise_signal(signal.SIGTERM)"


@pytest.mark.parametrize(
    ("use", "setup", "ending", "state", "status"),
    [
        (WITH, "", "sys.exit(0)", "finished", 0),
        (WITH, "", "sys.exit(3)", "failed", 3),
        (WITH, "", "raise KeyboardInterrupt", "stopped", -signal.SIGINT),
        (WITH, "", "1 / 0", "failed", 1),
        (BARE, "", "pass", "finished", 0),
        (BARE, "", "1 / 0", "failed", 1),
        (FINALLY, "", "1 / 0", "failed", 1),
        (WITH, "", TERMINATE, "stopped", -signal.SIGTERM),
        (WITH, "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))", TERMINATE, "stopped", 7),
    ],
)
def test_state_and_exit_status(use, setup, ending, state, status):
    script = SCRIPT.format(use=use, setup=setup, ending=ending, sigterm=ending == TERMINATE)
    with python(script, wait=False) as process:
        try:
            url = process.stdout.readline().strip()
            assert scrape(url).value("gradlens_run_state", state="running") == 1
            process.stdin.close()

            def ended():
                with contextlib.suppress(OSError):
                    states = scrape(url).by("state", "gradlens_run_state")
                    return not states["running"] and states

            assert [name for name, on in wait_for(ended).items() if on] == [state]
            wait_for(
                lambda: ended() is None and process.poll() is not None
            )  # a stop shows before close() does
            assert process.returncode == status
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("method", "ending", "state"),
    [
        ("fork", "pass", "finished"),
        ("fork", "1 / 0", "failed"),
        ("fork", "raise SystemExit(0)", "finished"),
        ("fork", "raise SystemExit(3)", "failed"),
        ("spawn", "1 / 0", "failed"),
        ("forkserver", "1 / 0", "failed"),
    ],
)
def test_a_trainer_in_a_child_process_is_closed_too(method, ending, state, tmp_path):
    train = (
        "import torch, gradlens_otel as gl;"
        f"monitor = gl.watch(torch.nn.Linear(1, 1), serve=False, store=False, textfile={str(tmp_path)!r});"
        f"{ending}"
    )
    script = f"""
        import multiprocessing, torch, gradlens_otel
        child = multiprocessing.get_context({method!r}).Process(target=exec, args=({train!r}, {{}}))
        child.start()
        child.join()
    """
    python(script)
    (file,) = tmp_path.glob("*.prom")
    assert Scrape(file.read_text()).value("gradlens_run_state", state=state) == 1
