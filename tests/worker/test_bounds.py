"""Series, queue and history all stay bounded, and lose nothing that matters."""

import math

import pytest
from torch import nn

from gradlens_otel.demo.models import Transformer
from gradlens_otel.demo.training import draw
from gradlens_otel.groups import MOST_GROUPS, group_layers
from gradlens_otel.worker import inbox
from gradlens_otel.worker.series import history
from tests.support.training import float64_norms, loss_of, mlp, python, serve, train, watch
from tests.support.web import scrape


def test_blocks_are_joined_by_a_fixed_rule():
    layers = [
        f"blocks.{i}.{part}" for i in range(256) for part in ("mlp.up", "mlp.down", "attention.qkv", "norm")
    ]
    groups = group_layers(["embed", *layers])
    assert (groups["embed"], groups["blocks.7.mlp.up"], groups["blocks.8.norm"]) == (
        "embed",
        "blocks.0-7.mlp",
        "blocks.8-15.norm",
    )


@pytest.mark.parametrize("pattern", ["{}", "head_{}", "a.{0}.b{0}", "x.0.experts.{}.w"])
def test_any_names_give_few_groups(pattern):
    layers = [pattern.format(index) for index in range(5000)]
    groups = group_layers(layers)
    assert list(groups) == layers
    assert len(set(groups.values())) <= MOST_GROUPS


def test_a_deep_models_groups_add_up_to_its_norm():
    model = Transformer(blocks=200, width=4, heads=1)
    with serve(model) as monitor:
        model(draw(None)[:, 1:]).square().mean().backward()
        monitor.log(1.0)
        metrics = scrape(monitor.url)
    groups = metrics.by("layer", "gradlens_layer_gradient_norm")
    assert math.hypot(*groups.values()) == pytest.approx(math.hypot(*float64_norms(model).values()), rel=1e-5)
    assert len(metrics.samples) < 1200
    order = [
        layer
        for _, layer in sorted(
            (s.labels["position"], s.labels["layer"]) for s in metrics.find("gradlens_layer_info")
        )
    ]
    assert order[:3] + order[-1:] == ["tokens", "positions", "blocks.0-7.norm1", "head"]


def test_a_full_queue_drops_detail_but_no_total_and_no_nonfinite_step(monkeypatch):
    monkeypatch.setattr(inbox, "CAPACITY", 8)
    with serve(nn.Linear(1, 1)) as monitor:
        with monkeypatch.context() as stuck:
            stuck.setattr(inbox.Inbox, "take", lambda _: None)
            for step in range(1, 101):
                monitor.log(math.nan if step == 50 or step > 80 else 1.0, tokens=10)
        metrics = scrape(monitor.url)
    assert metrics.value("gradlens_steps_total") == 100
    assert metrics.value("gradlens_tokens_total") == 1000
    assert metrics.value("gradlens_nonfinite_steps_total", source="loss") == 21
    assert metrics.value("gradlens_dropped_steps_total") == 84
    assert monitor.incidents()[0].step == 50


def test_history_keeps_the_latest_steps(monkeypatch):
    monkeypatch.setattr(history, "MOST_STEPS", 5)
    model = mlp()
    with watch(model) as monitor:
        train(model, monitor, 8)
    assert monitor.get_history()["step"] == [4, 5, 6, 7, 8]


def test_history_keeps_each_steps_norms_as_the_model_grows(monkeypatch):
    monkeypatch.setattr(history, "MOST_NUMBERS", 60)
    model, expected = mlp(), []
    with watch(model) as monitor:
        for step in range(25):
            if step == 22:
                model.append(nn.Linear(4, 4))
            loss_of(model).backward()
            expected.append(pytest.approx(float64_norms(model), rel=1e-5))
            monitor.log(1.0)
    kept = monitor.get_history()["grad_norm"]
    assert len(kept) > 3
    assert kept == expected[-len(kept) :]


def test_history_leaves_nothing_between_the_trainers_tensors():
    result = python("""
        import psutil
        from benchmarks.workloads import mlp
        from tests.support.training import watch
        model, inputs, _ = mlp()
        monitor = watch(model)
        for step in range(5001):
            model(inputs).square().mean().backward()
            model.zero_grad()
            monitor.log(1.0)
            if step in (1500, 5000):
                print(psutil.Process().memory_info().rss >> 20)
    """)
    early, late = map(int, result.stdout.split())
    assert late - early < 30


def test_custom_names_are_capped():
    with serve(mlp()) as monitor:
        for step in range(200):
            monitor.log(1.0, {f"epoch {step}": 1})
        assert len(scrape(monitor.url).find("gradlens_custom")) == 50


def test_a_layers_huge_name_is_shortened_and_stays_its_own():
    model = nn.ModuleDict({"x" * 40_000 + end: nn.Linear(2, 2) for end in "ab"})
    with serve({"y" * 40_000: model}) as monitor:
        sum(parameter.sum() for parameter in model.parameters()).backward()
        monitor.log(1.0)
        metrics = scrape(monitor.url)
    assert len(metrics.by("layer", "gradlens_layer_gradient_norm")) == 2
    assert len(metrics.text) < 50_000
