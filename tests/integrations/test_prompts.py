"""A monitor that stays open in a notebook, or at a prompt."""

import json
import os
import sys
import time

import pytest

from tests.support.ranks import ENVIRONMENT

pytestmark = pytest.mark.extended

START = """
import asyncio, json, threading, time, torch, gradlens_otel as gl
model = torch.nn.Linear(2, 1)
monitor = gl.watch(model, serve=False, store=False, stall_after=0.8)
def train():
    for _ in range(3):
        (loss := model(torch.ones(2)).sum()).backward()
        monitor.log(loss)
def stalls():
    return [one.resolved_step is None for one in monitor.incidents() if one.kind == "stall"]
"""
LONG = 2  # seconds


@pytest.fixture
def cell(tmp_path, monkeypatch):
    from jupyter_client.manager import KernelManager

    for name, value in (
        ENVIRONMENT | dict.fromkeys(("IPYTHONDIR", "JUPYTER_DATA_DIR"), str(tmp_path))
    ).items():
        monkeypatch.setenv(name, value)
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=tmp_path)
    (client := manager.blocking_client()).start_channels()

    def run(code):
        """Gives whether each stall so far is open."""
        reply = client.execute(code, user_expressions={"stalls": "stalls()"}, reply=True, timeout=120)[
            "content"
        ]
        assert reply["status"] == "ok", reply
        return json.loads(reply["user_expressions"]["stalls"]["data"]["text/plain"].lower())

    try:
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_an_idle_notebook_pages_nobody_and_a_hung_cell_does(cell):
    assert cell(START + "train()") == []
    time.sleep(LONG)
    assert cell("train()") == []
    assert cell(f"time.sleep({LONG})") == []  # a cell that never trained
    assert cell(f"train(); time.sleep({LONG})") == [True]
    assert cell(f"train(); await asyncio.sleep({LONG})") == [False, True]
    time.sleep(LONG / 2)
    assert (
        cell("threading.Thread(target=lambda: (train(), time.sleep(60)), daemon=True).start()") == [False] * 2
    )
    time.sleep(LONG)
    assert cell("pass") == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["-i"], ["-m", "IPython", "--simple-prompt", "-i"]], ids=["python", "ipython"]
)
def test_so_does_a_prompt(tmp_path, arguments):
    import pexpect

    (tmp_path / "start.py").write_text(START + "train()\nprint('trained')")
    environ = (
        os.environ | ENVIRONMENT | {"IPYTHONDIR": str(tmp_path), "PYTHON_HISTORY": str(tmp_path / "history")}
    )
    with pexpect.spawn(
        sys.executable, [*arguments, "start.py"], cwd=tmp_path, env=environ, timeout=120
    ) as prompt:
        prompt.expect_exact("trained")
        time.sleep(LONG)
        prompt.sendline(f"train(); print('idle', stalls()); time.sleep({LONG}); print('hung', stalls())")
        prompt.expect(r"idle (\[.*?\]).*hung (\[.*?\])", timeout=30)
        assert prompt.match.groups() == (b"[]", b"[True]")
