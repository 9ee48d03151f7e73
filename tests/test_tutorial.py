"""The tutorial, followed as a reader would: its files are saved, its commands typed, and their output compared."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import ROOT, output_of, running, wait_for
from tests.support.web import fetch, free_port

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)
FILES = ("train.py", "listen.py")


def scripts(page):
    return dict(zip(FILES, (text for kind, text in BLOCK.findall(page) if kind == "python"), strict=True))


def shows(output, promised):
    """Whether the output begins as promised, however its lines wrap. Three dots stand for any text.

    More may follow, since the monitor's own thread and its advice on speed go by the clock.
    """
    pieces = (re.escape("".join(piece.split())) for piece in promised.split("..."))
    return re.match(".*".join(pieces), "".join(output.split()))


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_examples_are_the_files_that_the_tutorial_shows():
    assert scripts(PAGE) == {name: (ROOT / "examples/tutorial" / name).read_text() for name in FILES}


@pytest.mark.extended
def test_each_command_prints_what_the_tutorial_shows(tmp_path, monkeypatch):
    live, viewer, listener = free_port(), free_port(), free_port()
    ports = {"19640": live, "19639": viewer, "19650": listener}
    page = re.sub("|".join(ports), lambda usual: str(ports[usual[0]]), PAGE)
    for name, text in scripts(page).items():
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("GRADLENS_DIRECTORY")
    monkeypatch.setenv("GRADLENS_PORT", str(live))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    other_terminals = {
        "gradlens-otel serve": (["--port", viewer], viewer, tmp_path / "viewer.log"),
        "python listen.py": ([], listener, alerts := tmp_path / "alerts.log"),
    }

    with contextlib.ExitStack() as terminals:
        for kind, block in BLOCK.findall(page):
            if kind == "text":
                wait_for(lambda block=block: shows(alerts.read_text(), f"...{block}..."), what=block)
            for command, promised in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                if command.startswith("export "):
                    monkeypatch.setenv(*command.removeprefix("export ").split("=", 1))
                elif command in other_terminals:
                    options, port, log = other_terminals.pop(command)
                    terminals.enter_context(
                        running([*command.split(), *options], log, lambda p=port: listens(p))
                    )
                    wait_for(
                        lambda log=log, promised=promised: shows(log.read_text(), promised), what=promised
                    )
                else:
                    done = subprocess.run(
                        command,
                        shell=True,
                        cwd=tmp_path,
                        text=True,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                    )
                    assert done.returncode == 0, done.stdout
                    assert shows(done.stdout, promised), f"{command}\n{done.stdout}"
        assert not other_terminals
        assert fetch(f"http://127.0.0.1:{viewer}/")[0] == 200

    listed = output_of("gradlens-otel", "runs", "--json", cwd=tmp_path)
    runs = {run["run"]: run for run in map(json.loads, listed.splitlines())}
    verdicts = {name: run["verdict"] for name, run in runs.items()}
    assert verdicts == {"first": "healthy", "broken": "recovered", "night": "healthy"}
    assert runs["night"]["loss"] == runs["first"]["loss"]
    assert "[critical]" not in alerts.read_text().partition("[resolved]")[2]
