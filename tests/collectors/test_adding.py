"""The signal and the engine of docs/architecture.md, added to a copy of the package as that page says."""

import json
import os
import re
import textwrap

import pytest

from tests.support.extending import copy_package
from tests.support.tools import ROOT
from tests.support.training import python

JOB = """
import json, torch, gradlens_otel as gl
from tests.support.training import float64_norms, mlp, serve
from tests.support.web import scrape

def move(parameter):
    parameter.main_grad, parameter.grad = parameter.grad, None

reference, model, inputs = mlp(), mlp(), torch.randn(32, 8)
reference(inputs).sum().backward()
for parameter in model.parameters():
    parameter.main_grad = None
    parameter.register_post_accumulate_grad_hook(move)
with serve(model, store=True) as monitor:
    model(inputs).sum().backward()
    monitor.log(1.0)
    norms = monitor.get_stats()["grad_norm"]
    served = scrape(monitor.url).by("layer", "gradlens_layer_output_mean")
stored = gl.open_run(monitor.directory).layers("output_mean")
means = {str(place): reference[: place + 1](inputs).mean().item() for place in (0, 2, 4)}
stored = dict(zip(stored.layers, stored.values.ravel().tolist()))
print(json.dumps([(served, means), (stored, means), (norms, float64_norms(reference))]))
"""


def test_a_signal_takes_three_files_and_an_engine_two(tmp_path, monkeypatch):
    package, insert = copy_package(tmp_path)
    blocks = re.findall(r"```python\n(.*?) *```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    field, signal, engine = map(textwrap.dedent, blocks)

    insert("catalog/fields.py", "FIELDS =", field)
    (package / "collectors/signals/means.py").write_text(signal)
    insert("collectors/signals/sampler.py", r"SIGNALS.* = \[", "from .means import *\n", "OutputMeans,")
    (package / "loop/engines/main_grad.py").write_text(engine)
    insert("loop/engines/__init__.py", r"ENGINES.* = \[", "from .main_grad import *\n", "MainGrad,")
    monkeypatch.chdir(tmp_path)
    result = python(JOB, PYTHONPATH=os.pathsep.join(map(str, (tmp_path, ROOT, ROOT / "exporters"))))
    assert result.returncode == 0, result.stderr
    for found, expected in json.loads(result.stdout):
        assert found == pytest.approx(expected, rel=1e-5)
