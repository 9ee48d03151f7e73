"""A simulated mesh of data, tensor and pipeline parallelism."""

import pytest

from benchmarks.mesh import simulate


@pytest.mark.parametrize(("data", "tensor"), [(1, 1), (5, 4)])
def test_each_layer_has_one_series_for_each_figure_however_many_ranks_hold_it(data, tensor):
    outcome = simulate(data, tensor, pipeline=3, blocks=2, rounds=1)
    assert outcome.error < 1e-12
    # Rank 0 has all 36 layers' places and gradients. The first rank of each stage has its 12 activations.
    speaking = {rank: count for rank, count in enumerate(outcome.series) if count}
    assert speaking == {0: 2 * 36 + 12, data * tensor: 12, 2 * data * tensor: 12}
