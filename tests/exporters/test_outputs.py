"""What it takes to add an output, and what every output can count on."""

import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from gradlens_otel_exporters import exporters, outputs
from gradlens_otel_exporters.outputs.base import Output
from tests.support.tools import ROOT, output_of

TOY = """
from pathlib import Path

from gradlens_otel_exporters.outputs.base import Output


class Toy(Output):
    def __init__(self, context):
        self._path, self._seen = Path(context.settings.toy), []

    def publish(self, update):
        self._seen += [(one.step, one.loss) for one in update.samples]
        self._seen += [change.incident.kind for change in update.changes]

    def close(self, deadline):
        self._path.write_text(" ".join(sorted(map(str, self._seen))))
"""
TRAINING = """
import sys, torch, gradlens_otel as gl

for settings in ({}, {"toy": "seen"}):
    assert "gradlens_otel_exporters.outputs.toy" not in sys.modules
    with gl.watch(torch.nn.Linear(2, 2), serve=False, store=False, **settings) as monitor:
        monitor.log(2.5)
        monitor.log(float("nan"))
"""


def test_an_output_is_its_file_a_setting_and_a_line_of_the_list(tmp_path):
    for package in (ROOT / "gradlens_otel", ROOT / "exporters/gradlens_otel_exporters"):
        shutil.copytree(package, tmp_path / package.name)
    (tmp_path / "gradlens_otel_exporters/outputs/toy.py").write_text(TOY)
    for name, before, line in (
        ("gradlens_otel/config.py", "    serve: bool", "    toy: str | None = None\n"),
        (
            "gradlens_otel_exporters/exporters.py",
            '    "webhook": (',
            '    "toy": ("toy:Toy", lambda one: one.toy),\n',
        ),
    ):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(before, line + before))
    output_of(sys.executable, "-c", TRAINING, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (tmp_path / "seen").read_text() == "(1, 2.5) (2, nan) nonfinite"


@pytest.fixture
def calls(monkeypatch):
    """Two outputs alone, of which the first always fails to publish. The clock stands at 100."""
    made = []

    class Noting(Output):
        def __init__(self, context):
            self.name = context.guard.name

        def publish(self, update):
            made.append((self.name, "publish"))
            assert self.name == "sound"

        def end(self):
            made.append((self.name, "end"))

        def linger(self, ended):
            made.append((self.name, "linger"))

        def close(self, deadline):
            made.append((self.name, deadline))

    monkeypatch.setitem(sys.modules, f"{outputs.__name__}.noting", SimpleNamespace(Noting=Noting))
    monkeypatch.setattr(exporters, "OUTPUTS", dict.fromkeys(("broken", "sound"), ("noting:Noting", bool)))
    monkeypatch.setattr(exporters, "time", SimpleNamespace(monotonic=lambda: 100))
    return made


def test_an_output_that_fails_spares_the_others_and_is_still_closed(calls, start):
    run = start()
    for _ in range(9):
        run.took([1])
    assert calls.count(("sound", "publish")) == 9
    assert run.health.guard("broken").status.reason == "errors"
    calls.clear()
    run.close()
    assert calls == [(name, call) for call in ("end", "linger") for name in ("broken", "sound")] + [
        ("broken", 102.3),
        ("sound", 102.5),
    ]
