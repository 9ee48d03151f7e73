"""Attention, routers and Adam's state, against the same figures worked out in float64."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradlens_otel.detectors.detection import Detection
from gradlens_otel.records import Layers
from tests.detectors.runs import healthy
from tests.support.training import serve, watch
from tests.support.web import scrape

FUTURE = torch.ones(12, 12, dtype=torch.bool).triu(1)


class Attention(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.packed = way, nn.MultiheadAttention(16, 2, batch_first=True)

    def split(self, x):
        projected = F.linear(x, self.packed.in_proj_weight, self.packed.in_proj_bias)
        return projected.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        if self.way == "packed":
            return self.packed(x, x, x, attn_mask=FUTURE)[0]
        query, key, value = self.split(x)
        if self.way == "fused":
            return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        logits = (query @ key.mT / 8**0.5).masked_fill(FUTURE, torch.finfo().min)
        if self.way == "shifted":
            logits = logits - logits.max(dim=-1, keepdim=True).values
        return logits.softmax(-1) @ value


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.pick, self.after = nn.Linear(16, 8), nn.Linear(2, 1)

    def forward(self, x):
        chances, self.chosen = self.pick(x).softmax(-1).topk(2)
        return self.after(chances)


def figures(model, x, optimizer=None):
    with serve(model, activations_every=1) as monitor:
        for _ in range(4):
            model.zero_grad()
            (loss := model(x).square().mean()).backward()
            if optimizer:
                optimizer.step()
            monitor.log(loss)
        monitor.get_stats()
        return scrape(monitor.url)


@pytest.mark.parametrize("way", ["fused", "eager", "packed", "shifted"])
def test_the_largest_logit_and_the_entropy_are_those_of_the_whole_matrix(way):
    torch.manual_seed(0)
    model, x = nn.Sequential(Attention(way)), 3 * torch.randn(2, 12, 16)
    seen = figures(model, x)
    query, key, _ = model[0].split(x).detach().double()
    logits = (query @ key.mT / 8**0.5).masked_fill(FUTURE, -math.inf)
    entropy = torch.distributions.Categorical(logits=logits).entropy()[..., 1:] / torch.arange(2, 13).log()
    assert seen.value("gradlens_layer_attention_logit_max") == pytest.approx(logits.max().item(), rel=1e-5)
    assert seen.value("gradlens_layer_attention_entropy_ratio") == pytest.approx(
        entropy.mean().item(), rel=1e-4
    )


@pytest.mark.parametrize("way", ["fused", "eager", "packed"])
def test_looking_changes_no_bit_and_draws_no_random_number(way):
    def trained(**settings):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), Mixture(), nn.Linear(1, 16), Attention(way))
        optimizer = torch.optim.Adam(model.parameters())
        with watch(model, **settings) as monitor:
            for _ in range(6):
                (loss := model(torch.randn(4, 12, 16)).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.log(loss)
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(trained(activations_every=1), trained(enabled=False), rtol=0, atol=0)


def test_a_router_is_found_by_what_it_does_and_an_accuracy_is_none():
    torch.manual_seed(0)
    model, x = nn.Sequential(Mixture()), torch.randn(200, 16)
    seen = figures(model, x)
    shares = np.sort(np.bincount(model[0].chosen.flatten(), minlength=8)) / 400
    assert seen.by("layer", "gradlens_layer_expert_load_max_ratio") == {"0": pytest.approx(shares[-1])}
    assert seen.value("gradlens_layer_expert_concentration_ratio") == pytest.approx(
        (shares[-2:].sum() - 0.25) / 0.75
    )
    model[0].after = nn.Identity()
    assert figures(model, x).by("layer", "gradlens_layer_expert_load_max_ratio") == {}


@pytest.mark.parametrize(("epsilon", "swamped"), [(1e-12, 0), (100.0, 1)])
def test_the_gradient_is_set_against_adams_moment(epsilon, swamped):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.05, eps=epsilon)
    seen = figures(model, torch.randn(32, 16), optimizer)
    root = (optimizer.state[model[0].weight]["exp_avg_sq"].double() / (1 - 0.999**4)).sqrt()
    ratio = (model[0].weight.grad / root.clamp(min=epsilon)).square().mean().sqrt().item()
    assert seen.value("gradlens_layer_adam_gradient_to_moment") == pytest.approx(ratio, rel=1e-4)
    assert seen.value("gradlens_layer_adam_epsilon_ratio") == swamped


def warnings(**series):
    detection = Detection()
    for sample in healthy(600):
        if sample.step % 10 == 0:
            sample.layers = {name: Layers.of({"block": value(sample.step)}) for name, value in series.items()}
        detection.observe(sample)
    return [
        (one.kind, one.layer, one.detected_step) for one in detection.incidents() if one.severity != "info"
    ]


def test_logits_warn_when_they_grow_and_attention_narrows_and_not_for_either_alone():
    growing, narrowing = (lambda step: 2 * 1.01**step), (lambda step: 0.99**step)
    assert warnings(attention_logit_max=growing, attention_entropy=narrowing) == [
        ("attention_growth", "block", 360)
    ]
    assert warnings(attention_logit_max=growing, attention_entropy=lambda step: 0.5) == []
    assert warnings(attention_logit_max=lambda step: 300, attention_entropy=narrowing) == []


def test_a_router_warns_when_it_stays_crowded():
    assert warnings(expert_concentration=lambda step: 0.95 if step >= 300 else 0.5) == [
        ("router_collapse", "block", 320)
    ]
    assert warnings(expert_concentration=lambda step: 0.95 if step in (300, 310) else 0.5) == []


def test_a_young_router_may_crowd_and_must_then_even_out():
    assert warnings(expert_concentration=lambda step: 0.95 if 20 <= step <= 80 else 0.5) == []
    assert warnings(expert_concentration=lambda step: 0.95) == [("router_collapse", "block", 120)]
