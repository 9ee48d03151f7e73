"""A figure of the whole model, added to a copy of the package by its declaration and its signal alone."""

import base64
import json
import os

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.extending import copy_package
from tests.support.tools import ROOT
from tests.support.training import python

FIGURE = 'PEAK = Figure("peak", Gauge("gradlens.peak_output", "Largest output, sampled."), sampled=True)\n'

SIGNAL = """
from gradlens_otel.catalog import PEAK
from gradlens_otel.collectors.signals.base import Signal

class PeakValue:
    def __init__(self, gathered):
        self._gathered = gathered

    def write(self, sample):
        sample.figures[PEAK.column] = float(self._gathered.values().max())

class Peak(Signal):
    name = "peak"

    def __init__(self, context):
        self._copier = context.copier

    def start(self, round, events):
        self._peaks = []
        if round.steps == 0:
            events.forward = lambda layer, module, inputs, output: self._peaks.append(output.max())

    def finish(self, layout):
        return [PeakValue(self._copier.gather(self._peaks))]
"""

JOB = """
import json, torch, gradlens_otel as gl
from torch.utils.tensorboard import SummaryWriter
from tests.support.tools import wait_for
from tests.support.training import serve
from tests.support.web import fetch, scrape

model, inputs = torch.nn.Sequential(torch.nn.Linear(8, 4)), torch.randn(32, 8)
expected, served = model(inputs).max().item(), []

def drawn():
    return dict(json.loads(fetch(monitor.url + "/api/v1/page/steps")[1])["curves"]).get("peak")

with SummaryWriter("logs"), serve(model, store=True, trackers=["tensorboard"], activations_every=20) as monitor:
    for step in range(1, 46):
        model(inputs * step).sum().backward()
        monitor.log(1.0)
        if step in (1, 15, 45):
            served.append(scrape(monitor.url).value("gradlens_peak_output"))
    wait_for(lambda: monitor.directory and len(gl.open_run(monitor.directory).steps()["step"]))
    [curve] = wait_for(drawn)
stored = gl.open_run(monitor.directory).steps()["peak"]
print(json.dumps([expected, served, stored.tolist(), curve]))
"""


def test_a_figure_reaches_the_series_the_store_the_page_and_a_tracker(tmp_path, monkeypatch):
    package, insert = copy_package(tmp_path)

    insert("catalog/figures.py", "FIGURES =", FIGURE)
    (package / "collectors/signals/peak.py").write_text(SIGNAL)
    insert("collectors/signals/sampler.py", r"SIGNALS.* = \[", "from .peak import Peak\n", "Peak,")
    monkeypatch.chdir(tmp_path)
    result = python(JOB, PYTHONPATH=os.pathsep.join(map(str, (tmp_path, ROOT, ROOT / "exporters"))))
    assert result.returncode == 0, result.stderr
    expected, served, stored, curve = json.loads(result.stdout)
    peak = pytest.approx(expected, rel=1e-6)
    assert served == [peak, peak, None]  # it holds until a round does not renew it
    assert [(step, value) for step, value in enumerate(stored, 1) if value == value] == [(1, peak)]
    assert [np.frombuffer(base64.b64decode(curve[axis])).tolist() for axis in "xy"] == [[1], [peak]]
    sent = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("gradlens/peak")
    assert [(one.step, one.value) for one in sent] == [(1, peak)]
