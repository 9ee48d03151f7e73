"""Sums through a real store, with every rank's node in this process."""

import random

import numpy as np
import pytest
import torch.distributed as dist

from gradlens_otel.distributed.tree import FAN_OUT, KEPT_SECONDS, MOST_AWAITED, Node
from gradlens_otel.worker.replicas import odd_ranks


def settle(nodes, now=0.0):
    totals = [{} for _ in nodes]
    for _ in range(8):
        for index in random.Random(_).sample(range(len(nodes)), len(nodes)):
            totals[index] |= nodes[index].exchange(now)
    return totals


@pytest.mark.parametrize("size", [2, FAN_OUT + 1, FAN_OUT + 2, 300])
def test_every_rank_gets_the_sum_and_no_key_is_left(size):
    store, values = dist.HashStore(), np.random.default_rng(0).random((size, 3, 5))
    nodes = [Node(store, "job", index, size) for index in range(size)]
    for node, steps in zip(nodes, values, strict=True):
        for step, row in enumerate(steps):
            node.add((step, 0), {"all": row}, 0.0)
    for totals in settle(nodes):
        np.testing.assert_allclose([totals[step, 0]["all"] for step in range(3)], values.sum(0), rtol=1e-12)
    assert store.num_keys() == 0


def test_a_silent_rank_gives_no_sum_and_nothing_piles_up():
    store = dist.HashStore()
    nodes = [Node(store, "job", index, 20) for index in range(20) if index != 1]
    for step in range(200):
        for node in nodes:
            node.add((step, 0), {"all": np.ones(1)}, float(step))
            assert node.exchange(float(step)) == {}
    settle(nodes, 200 + KEPT_SECONDS)
    assert store.num_keys() == 3  # one from each child of the silent rank
    assert not any(node.busy for node in nodes)


def test_ranks_that_give_different_names_all_get_each():
    store = dist.HashStore()
    nodes = [Node(store, "job", index, 40) for index in range(40)]
    for index, node in enumerate(nodes):
        node.add((1, 1), {f"stage {index % 4}": np.full(1 + index % 4, index)}, 0.0)
    expected = {f"stage {stage}": [sum(range(stage, 40, 4))] * (1 + stage) for stage in range(4)}
    for totals in settle(nodes):
        assert {name: values.tolist() for name, values in totals[1, 1].items()} == expected


def test_large_terms_pass_a_real_store_and_take_bounded_memory():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    nodes, size = [Node(server, "job", index, 2) for index in range(2)], MOST_AWAITED // 16
    for step in range(20):
        for node in nodes:
            node.add((step, 0), {"all": np.ones(size)}, 0.0)
    totals = {}
    for _ in range(20):
        totals |= {key: terms["all"].sum() for node in nodes for key, terms in node.exchange(0.0).items()}
    assert totals == {(step, 0): 2 * size for step in range(16)}


@pytest.mark.parametrize("size", [3, 4, 1024])
def test_every_replica_names_the_one_that_differs_and_none_if_two_do(size):
    ranks, draw = tuple(range(5, 5 + 8 * size, 8)), random.Random(size)

    def named(checksums):
        all_ = np.array(checksums, float)
        sums = [np.array([one]) for one in (all_.sum(), all_ @ all_, all_ @ ranks)]
        return {
            one
            for rank, own in zip(ranks, all_, strict=True)
            for one in odd_ranks(ranks, rank, own[None], *sums)
        }

    for _ in range(10):
        (usual, other, third), (odd, second) = draw.sample(range(65521), 3), draw.sample(range(size), 2)
        checksums = [usual] * size
        checksums[odd] = other
        assert named(checksums) == {ranks[odd]}
        checksums[second] = third
        assert named(checksums) == {None}
