"""A loop that waits for a verdict only above `Judge.limits` misses no sudden page, and seldom waits."""

import numpy as np
import pytest

from gradlens_otel.detectors.judge import Judge
from tests.detectors.runs import assign, during, healthy, judged, layers, scale, scale_layers


def is_over(sample, limits):
    by_layer = sample.gradients.as_dict()
    return (
        sample.loss > limits.loss
        or sample.gradient_norm > limits.gradient_norm
        or any(by_layer[name] > most for name, most in limits.layers.as_dict().items())
    )


def waits_and_pages(samples, judge):
    waits, pages = [], []
    for sample in samples:
        waits += [sample.step] * is_over(sample, judge.limits)
        pages += [sample.step for one in judge.observe(sample) if one.severity == "critical"]
    return waits, pages


def pile_up(samples):
    assign(samples, gradient_cosine=0.98, gradients_kept=True)
    scale(samples, "gradient_norm", np.arange(1, len(samples) + 1) ** 0.5)


FAULTS = {
    "loss": lambda samples: scale(samples, "loss", 1.5),
    "whole": lambda samples: scale(samples, "gradient_norm", 15),
    "layer": lambda samples: scale_layers(samples, 1, 100, 1, 1),
    "pile": pile_up,
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_step_that_pages_is_over_a_limit_and_no_healthy_or_later_one_is(name):
    run = healthy(live=True)
    scale_layers(run, 1, 0.01, 1, 1)
    FAULTS[name](during(run, 400))
    waits, pages = waits_and_pages(run, Judge())
    assert (waits[0] >= 400, [waits[-1]]) == (True, pages)


def test_the_first_steps_of_a_resume_are_waited_for():
    run, before, after = healthy(live=True), Judge(), Judge()
    judged(run[:400], before)
    after.resume(before.state(), 401, known=True)
    assert waits_and_pages(run[400:], after) == ([401, 402, 403, 404, 405], [])


def test_a_layer_that_the_optimizer_leaves_alone_is_not_waited_for():
    run = healthy(live=True)
    run[50].layers["update_ratio"] = layers(1e-3, 0, 1e-3, 1e-3)
    scale_layers(during(run, 100), 1, 1e3, 1, 1)
    assert waits_and_pages(run, Judge()) == ([], [])
