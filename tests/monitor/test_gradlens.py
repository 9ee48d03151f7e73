"""Programs written for gradlens 0.2.0, which is also the reference here."""

import copy
import re
from importlib.metadata import metadata

import gradlens
import pytest
import torch

from tests.support.training import mlp, python, watch


def test_gradlens_readme_example_runs_with_only_its_import_changed():
    examples = re.findall(r"```python\n(.*?)```", metadata("gradlens")["Description"], re.DOTALL)
    example = next(example for example in examples if "get_history" in example)
    result = python(
        example.replace("import gradlens as", "import gradlens_otel as"),
        GRADLENS_PORT="0",
        GRADLENS_STORE="0",
    )
    assert result.returncode == 0, result.stderr
    assert "error" not in result.stdout.lower()
    assert re.search(r"\d\.\d+", result.stdout)


def both(steps, spoil=False):
    ours = mlp()
    theirs = copy.deepcopy(ours)
    results = []
    for model, start in ((ours, watch), (theirs, gradlens.watch)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with start(model) as monitor:
            for step in range(steps):
                optimizer.zero_grad()
                loss = model(torch.randn(16, 8)).square().mean() * (torch.nan if spoil else 1)
                loss.backward()
                optimizer.step()
                monitor.log(loss=loss.item(), metrics={"accuracy": step / 10})
            results.append((monitor.get_stats(), copy.deepcopy(monitor.get_history())))
    return results


def close_to(value):
    return value and pytest.approx(value, rel=1e-5)


def test_shared_keys_give_gradlens_figures():
    (stats, history), (their_stats, their_history) = both(10)
    for key, value in their_stats.items():
        assert stats[key] == close_to(value), key
    for key, values in their_history.items():
        assert history[key] == [close_to(value) for value in values], key


def test_nan_alert_has_gradlens_form():
    (stats, _), (their_stats, _) = both(1, spoil=True)
    assert stats["nan_alert"] == their_stats["nan_alert"] == "Gradient@4.bias"
    assert stats["grad_norm"] == their_stats["grad_norm"]
