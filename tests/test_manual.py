"""The manual's Python snippets run, its commands exist, and its links lead somewhere."""

import re

import pytest
import torch
from opentelemetry.sdk.metrics import MeterProvider

import gradlens_otel as gl
from gradlens_otel import catalog, lifecycle
from gradlens_otel.cli import main
from grafana.panels import graph
from grafana.queries import this_run
from tests.support.tools import ROOT
from tests.support.training import mlp

PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for pattern in ("*.md", "docs/*.md", "benchmarks/*.md", "examples/*.md")
    for page in sorted(ROOT.glob(pattern))
}
SNIPPETS = {name: re.findall(r"^```python\n(.*?)^```", text, re.M | re.S) for name, text in PAGES.items()}
del SNIPPETS["docs/tutorial.md"]  # whole programs, which test_tutorial.py runs


@pytest.mark.parametrize("name", [name for name in SNIPPETS if SNIPPETS[name]])
def test_snippets_run(name, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADLENS_PORT", "0")
    model = mlp()
    given = {"torch": torch, "gl": gl, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    given |= {"loader": [(torch.randn(32, 8), torch.randint(4, (32,)))] * 10, "provider": MeterProvider()}
    given |= {"graph": graph, "of": this_run, "catalog": catalog, "Field": catalog.Field}
    for snippet in SNIPPETS[name]:
        exec(snippet, given)
    lifecycle.close_abandoned()
    assert not [message for message in caplog.messages if "failed" in message]


@pytest.mark.parametrize("name", PAGES)
def test_links_commands_and_metrics_exist(name):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name]):
        target = (ROOT / name).parent / path if path else ROOT / name
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
    assert set(
        re.findall(r"(?:^|`|\$ )gradlens-otel ([a-z]+)(?:`| -| [\w-]*[./:A-Z])", PAGES[name], re.M)
    ) <= set(main.commands)
    named = set(re.findall(r"\b(gradlens_(?!otel)\w*[a-z])\b", PAGES[name]))
    assert named <= {str(metric) for metric in catalog.METRICS}
