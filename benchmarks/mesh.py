"""A simulated mesh of data, tensor and pipeline parallelism, whose ranks run the worker's code on made-up norms."""

import math
import time
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from gradlens_otel import catalog
from gradlens_otel.collectors.gradients.reading import AppliedGradient, Reading, Selection
from gradlens_otel.collectors.signals.base import LayerValues
from gradlens_otel.collectors.step import Step
from gradlens_otel.distributed.tree import Node
from gradlens_otel.guard import Health
from gradlens_otel.loop.engines.pieces import Sharding, Stage
from gradlens_otel.torch_access.copier import Gathered
from gradlens_otel.torch_access.model.layout import LayerNames
from gradlens_otel.worker.gradient import assemble
from gradlens_otel.worker.sample_builder import SampleBuilder
from gradlens_otel.worker.series.layers import LayerFigures
from gradlens_otel.worker.sums import Sums

PARTS = (
    "norm1",
    "qkv",
    "out",
    "norm2",
    "up",
    "down",
)  # of a block; all ranks of a stage hold its norm layers


class Outcome(NamedTuple):
    series: list[int]  # of layers, for each rank
    error: float  # the worst rank's, in the whole norm
    own_seconds: float  # rank 0's, for a step
    store_seconds: float
    posted_bytes: int  # that each rank gets in a step


class Rank:
    """Its tensor-parallel pieces, of which data parallelism makes copies, each have a norm of 1."""

    def __init__(self, number, data, tensor, pipeline, blocks):
        size = data * tensor * pipeline
        stage, place = divmod(number, data * tensor)
        layers = tuple(f"blocks.{stage * blocks + block}.{part}" for block in range(blocks) for part in PARTS)
        self.names = LayerNames(
            tuple(f"{one}.weight" for one in layers), layers, np.arange(len(layers)), layers
        )
        shares = np.array([1 / data / (tensor if "norm" in one else 1) for one in layers])
        own = Stage(tuple(range(place, size, data * tensor)), stage, stage == pipeline - 1)
        self.sharding = Sharding(None, range(size), shares, stage=own)
        self.selection = Selection(self.names, *np.ones((2, len(layers)), bool))
        self.sums, self.number = Sums(), number

    def begin(self, number, manifests):
        ones = Gathered(size := len(self.names.layers), [(slice(None), np.ones(size))])
        reading = Reading(self.selection, ones, None, [], self.sharding, number, 0.0)
        sampled = [LayerValues(catalog.LAYER_ACTIVATION_RMS, list(self.names.layers), ones)]
        self.step = Step(number, 0.0, [AppliedGradient(reading)], wall_time=0.0, sampled=sampled)
        self.gradient = assemble(self.step.gradient)
        self.terms = self.sums.terms(self.step, self.gradient, manifests)
        return self.terms

    def end(self, total, manifests):
        assert self.sums.complete(self.step, self.gradient, self.terms, total, manifests)

    def figures(self):
        """The whole norm, and the number of series of layers."""
        health = Health()
        (sample,) = SampleBuilder(health).read([(self.step, self.gradient)])
        layers = LayerFigures(None, self.number == 0, lambda: self, health.guard("sampling"))
        layers.add([sample])
        return sample.gradient_norm, sum(map(len, layers.series(0.0).values()))


def simulate(data, tensor, pipeline, blocks=10, rounds=10):
    """Through a real store. `blocks` is for each stage. The first round, which learns the names, is not timed."""
    size, manifests = data * tensor * pipeline, {}
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    nodes = [Node(server, "mesh", index, size) for index in range(size)]
    ranks = [Rank(number, data, tensor, pipeline, blocks) for number in range(size)]
    for step in range(rounds + 1):
        if step < 2:
            own, store = 0.0, time.process_time() - time.thread_time()
        totals = {}
        for rank in reversed(ranks):  # sums go up, and then totals come down
            began = time.thread_time()
            nodes[rank.number].add((step, step), rank.begin(step, manifests), 0.0)
            totals[rank.number] = nodes[rank.number].exchange(0.0)
        for rank in ranks:
            (total,) = (totals[rank.number] or nodes[rank.number].exchange(0.0)).values()
            rank.end(total, manifests)
            own += (time.thread_time() - began) * (rank.number == 0)
    store = time.process_time() - time.thread_time() - store
    norms, series = zip(*(rank.figures() for rank in ranks), strict=True)
    true = math.sqrt(pipeline * blocks * (2 + 4 * tensor))
    posted = sum(values.nbytes for values in total.values())
    return Outcome(
        list(series), max(abs(norm / true - 1) for norm in norms), own / rounds, store / rounds, posted
    )
