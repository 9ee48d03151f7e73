"""A seeded run's scrape and stored figures, held against a copy. `python -m tests.golden.test_golden` renews that."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from tests.support.stored import Job, stored
from tests.support.tools import ROOT
from tests.support.web import scrape

GOLDEN = Path(__file__).with_name("seeded_run.json")
BY_THE_CLOCK = ("_seconds", "_bytes", "goodput", "flops", "mfu", "time")
OF_THE_MACHINE = ("host", "version", "torch_version")


def seeded_run(directory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 4))
    model[0].bias.data[:8] = -100
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    settings = {"serve": True, "port": 0, "linger": 0, "activations_every": 10, "deep": "2", "deep_every": 30}
    with stored(model, directory, peak_flops=1e12, total_steps=100, **settings) as monitor:
        for step in range(1, 72):
            x = torch.randn(256, 8)
            loss = (model(x) - x[:, :4]).square().mean()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 0.02 if step < 60 else 1e-5
            (loss + (step >= 60) * 100 * model[2].bias.sum()).backward()
            optimizer.step()
            monitor.log(loss, {"accuracy": step / 100}, samples=256, tokens=1024)
            monitor.get_stats()
        samples = scrape(monitor.url).samples
    found = {}
    for name, labels, value, *_ in samples:
        if name.startswith("gradlens"):
            kept = ",".join(
                f"{key}={text}" for key, text in sorted(labels.items()) if key not in OF_THE_MACHINE
            )
            found[f"{name}{{{kept}}}"] = 0 if any(word in name for word in BY_THE_CLOCK) else value
    run = gl.open_run(monitor.directory)
    for name, column in run.steps().items():
        found[f"stored {name}"] = 0 if any(word in name for word in BY_THE_CLOCK) else float(column[-1])
    found.pop("stored worker_memory_bytes", None)  # it is there if another test has left a child process
    found.pop("stored gc_seconds", None)  # and this if a collection fell into a step
    for figure in run.figures:
        steps, layers, values = run.layers(figure)
        row = steps.tolist().index(31)
        found |= {
            f"stored {figure} of {layer}": value
            for layer, value in zip(layers, values[row].tolist(), strict=True)
        }
    return found


def test_the_scrape_and_the_store_hold_what_they_held(tmp_path):
    found, golden = seeded_run(tmp_path), json.loads(GOLDEN.read_text())
    assert {name: found.get(name, "absent") for name in golden} == pytest.approx(golden, rel=1e-3, abs=1e-6)
    assert sorted(found.keys() - golden.keys()) == []


@pytest.mark.parametrize("restored", [True, False])
def test_a_run_that_the_first_release_stored_resumes(restored, tmp_path):
    shutil.copytree(ROOT / "tests/history/stored/format-1", tmp_path / "format-1")
    job = Job()
    if restored:
        job.train(gl.watch(job.model, enabled=False), 100)
    with stored(job.model, tmp_path, run="format-1") as monitor:
        job.train(monitor, 30, first=101)
    run = gl.open_run(tmp_path / "format-1")
    assert [(one["continues"], one["redone_steps"]) for one in run.attempts] == [(None, 0), (1, 20), (2, 250)]
    assert run.steps()["step"].tolist() == list(range(1, 131))
    serious = [(one.number, one.kind) for one in run.incidents() if one.severity != "info"]
    assert serious == [(1, "nonfinite")] + [(2, "bad_resume")] * (not restored)
    assert run.explain()[0].outlook == "restarted"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        GOLDEN.write_text(json.dumps(seeded_run(folder), indent=0, sort_keys=True) + "\n")
