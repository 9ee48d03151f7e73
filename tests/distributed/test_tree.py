"""Sums through a real store, with every rank's node in this process."""

import random

import numpy as np
import pytest
import torch.distributed as dist

from gradlens_otel.distributed.tree import FAN_OUT, KEPT_SECONDS, Node


def settle(nodes, now=0.0):
    totals = [{} for _ in nodes]
    for _ in range(8):
        for index in random.Random(_).sample(range(len(nodes)), len(nodes)):
            totals[index] |= nodes[index].turn(now)
    return totals


@pytest.mark.parametrize("size", [2, FAN_OUT + 1, FAN_OUT + 2, 300])
def test_every_rank_gets_the_sum_and_no_key_is_left(size):
    store, values = dist.HashStore(), np.random.default_rng(0).random((size, 3, 5))
    nodes = [Node(store, "job", index, size, 5) for index in range(size)]
    for node, steps in zip(nodes, values, strict=True):
        for step, row in enumerate(steps):
            node.add((step, 0), row, 0.0)
    for totals in settle(nodes):
        np.testing.assert_allclose([totals[step, 0] for step in range(3)], values.sum(0), rtol=1e-12)
    assert store.num_keys() == 0


def test_a_silent_rank_gives_no_sum_and_nothing_piles_up():
    store = dist.HashStore()
    nodes = [Node(store, "job", index, 20, 1) for index in range(20) if index != 1]
    for step in range(200):
        for node in nodes:
            node.add((step, 0), np.ones(1), float(step))
            assert node.turn(float(step)) == {}
    settle(nodes, 200 + KEPT_SECONDS)
    assert store.num_keys() == 3  # one from each child of the silent rank
    assert not any(node.busy for node in nodes)
