"""The main job: a real model on real text, real Prometheus and Alertmanager, and the shipped rules."""

import subprocess
import time
import warnings

import torch
from torch.nn import functional as F

import gradlens_otel as gl
from gradlens_otel.demo.models import Transformer
from gradlens_otel.demo.training import text
from tests.support.tools import wait_for
from tests.support.training import mlp, serve, train
from tests.support.web import scrape


def language_model():
    """A model, a function that gives its logits, a text's tokens, and the layer to break."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    except OSError as error:
        warnings.warn(
            f"distilgpt2 cannot be downloaded, so the demo's model stands in: {error}", stacklevel=1
        )
        model = Transformer()
        return model, model, text(), "blocks.1.mlp.down"
    tokens = tokenizer(
        bytes(text()[:200_000].tolist()).decode(errors="ignore"), return_tensors="pt"
    ).input_ids[0]
    model.transformer.wte.requires_grad_(False)  # half of the weights, and most of a step's time
    return model, lambda batch: model(batch).logits, tokens, "transformer.h.3.mlp.c_fc"


def test_an_exploding_layer_pages_with_its_name_and_step(stack):
    torch.manual_seed(0)
    model, logits, tokens, layer = language_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    with gl.watch(model, run="e2e", port=stack.take_port(), store=False, linger=0) as monitor:

        def step():
            batch = tokens[torch.randint(len(tokens) - 17, (1, 1)) + torch.arange(17)]
            loss = F.cross_entropy(logits(batch[:, :-1])[0], batch[0, 1:])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss, tokens=16)

        for _ in range(200):
            step()
        wait_for(lambda: stack.query('gradlens_step{run="e2e"} == 200'))
        assert stack.query('ALERTS{run="e2e"}') == stack.pages("e2e") == []

        for parameter in model.get_submodule(layer).parameters():
            parameter.register_hook(lambda gradient: gradient * 1000)
        while not any(incident.severity == "critical" for incident in monitor.incidents()):
            step()
            assert monitor.get_stats()["step"] <= 210
        opened = time.monotonic()
        page = wait_for(lambda: stack.pages("e2e"))[0]
    assert (page["labels"]["alertname"], page["labels"]["severity"]) == (
        "GradlensExplodingGradients",
        "critical",
    )
    assert f"step 201, in layer {layer}." in page["annotations"]["description"]
    print(f"{type(model).__name__}: paged {page['arrived'] - opened:.1f} s after the incident opened")
    assert page["arrived"] - opened < 5


def test_nan_and_a_stall_page_too(stack):
    model = mlp()
    with serve(model, run="nan", port=stack.take_port(), stall_after=1) as monitor:
        train(model, monitor, 5)
        model[2].weight.data[0, 0] = torch.nan
        train(model, monitor, 2)
        wait_for(lambda: len(stack.query('ALERTS{run="nan", alertstate="firing"}')) == 2)
        page = wait_for(
            lambda: [p for p in stack.pages("nan") if p["labels"]["alertname"] == "GradlensNonFinite"]
        )[0]
    assert "step 6, in layer 2." in page["annotations"]["description"]
    assert stack.query('ALERTS{run="nan", alertname="GradlensRunStalled"}')


def test_a_live_scrape_is_clean_for_promtool(promtool):
    model = mlp()
    with serve(model) as monitor:
        train(model, monitor, 12, samples=32, tokens=1)
        monitor.log(torch.nan, {"accuracy": 1})
        body = scrape(monitor.url).text
    result = subprocess.run([promtool, "check", "metrics"], input=body, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
