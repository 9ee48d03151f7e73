"""A small transformer with a router, and the figures of a few steps of it, however it is compiled."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F

from gradlens_otel import catalog
from tests.support.training import serve
from tests.support.web import scrape

ATTENTION = (catalog.LAYER_ATTENTION_LOGIT, catalog.LAYER_ATTENTION_ENTROPY)
FIELDS = (*ATTENTION, catalog.LAYER_EXPERT_LOAD, catalog.LAYER_SPARSITY, catalog.LAYER_DEAD_UNITS)


def fused(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.3)


def written_out(query, key, value, bias=0):
    future = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).triu(1)
    return (query @ key.mT / 3 + bias).masked_fill(future, -math.inf).softmax(-1) @ value


class Attention(nn.Module):
    def __init__(self, attend, gain):
        super().__init__()
        self.attend, self.qkv, self.out = attend, nn.Linear(16, 48), nn.Linear(16, 16)
        self.qkv.weight.data *= gain

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        return self.out(self.attend(*self.split(x)).transpose(1, 2).flatten(2))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 6), nn.Linear(16, 24), nn.Linear(24, 16)
        self.up.bias.data[:6] = -30

    def forward(self, x):
        return self.gate(x).softmax(-1).topk(2).values[..., :1] * self.down(self.up(x).relu())


class Block(nn.Module):
    def __init__(self, attend, gain):
        super().__init__()
        self.norm, self.attention, self.mixture = nn.LayerNorm(16), Attention(attend, gain), Mixture()

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mixture(x)


class Model(nn.Module):
    def __init__(self, attend=fused, gains=(1, 4)):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
        self.blocks = nn.Sequential(*(Block(attend, gain) for gain in gains))
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens)).relu())


def tokens(length=40):
    return torch.randint(20, (8, length), generator=torch.Generator().manual_seed(length))


class Seen(NamedTuple):
    figures: dict  # by series and layer
    flops: float | None  # of a step
    reasons: dict  # by collector
    weights: list
    graphs: int

    def only(self, *fields):
        return {key: value for key, value in self.figures.items() if key[0] in [one.series for one in fields]}


def see(model, way=lambda model: model, batches=None, autocast=False, **settings):
    """`way` gives what the loop calls, or None for the model."""
    torch.compiler.reset()
    counters.clear()
    called = way(model)
    called, batches = model if called is None else called, batches or [tokens()] * 4
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with serve(model, **{"activations_every": 1, "peak_flops": 1e12} | settings) as monitor:
        for batch in batches:
            with torch.autocast("cpu", enabled=autocast):
                output = called(batch)
            (loss := getattr(output, "logits", output).float().square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss, tokens=batch.numel())
        monitor.get_stats()
        metrics = scrape(monitor.url) if monitor.url else None
    weights = [getattr(one, "_local_tensor", one).tolist() for one in model.parameters()]
    if metrics is None:
        return Seen({}, None, {}, weights, counters["stats"]["unique_graphs"])
    assert not any(metrics.by("component", catalog.ERRORS).values())
    figures = {
        (one.series, layer): value for one in FIELDS for layer, value in metrics.by("layer", one).items()
    }
    speed = metrics.value(catalog.MODEL_FLOPS)
    flops = speed and speed * metrics.value(f"{catalog.STEP_DURATION}_sum") / (len(batches) - 1)
    reasons = {
        one: "".join(metrics.by("reason", catalog.COLLECTOR_UP, collector=one))
        for one in ("attention", "mfu")
    }
    return Seen(figures, flops, reasons, weights, counters["stats"]["unique_graphs"])


def assert_as_eager(make, way, rel=1e-4, eagerly=lambda model: model, **options):
    """The figures of eager mode, with the weights and the graphs of a run that nobody watches."""
    eager, seen = see(make(), eagerly, **options), see(make(), way, **options)
    bare = see(make(), way, enabled=False, **options)
    assert bare.graphs > 0
    assert (seen.graphs, seen.weights) == (bare.graphs, bare.weights)
    assert eager.figures
    assert seen.figures == pytest.approx(eager.figures, rel=rel)
    assert seen.flops == pytest.approx(eager.flops)
    assert seen.reasons == eager.reasons
    return seen
