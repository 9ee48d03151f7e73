import numpy as np
import pytest

from gradlens_otel.records import Layers
from tests.detectors.runs import NAMES, assign, during, healthy, layers, only, scale, scale_layers, serious


def test_gradients_that_stay_high_have_an_onset_a_peak_and_an_end():
    run = healthy()
    scale(during(run, 400, 449), "gradient_norm", 30)
    run[429].gradient_norm = 1e12
    incident = only(run, "exploding_gradients", "critical")
    assert (incident.step, incident.detected_step, incident.resolved_step) == (400, 404, 479)
    assert (incident.peak, incident.peak_step, incident.layer) == (1e12, 430, None)


def test_gradients_may_drift_fourfold():
    run = healthy()
    scale(during(run, 400), "gradient_norm", 4)
    assert serious(run) == []


def test_large_first_gradients_do_not_excuse_a_later_jump():
    run = healthy()
    scale(during(run, 1, 50), "gradient_norm", np.geomspace(50, 1, 50))
    scale(during(run, 600), "gradient_norm", 20)
    assert only(run, "exploding_gradients", "critical").detected_step == 604


def test_earlier_bursts_do_not_hide_an_eruption():
    run = healthy()
    scale(run[300:380:20], "gradient_norm", 1e6)
    scale(during(run, 400, 420), "gradient_norm", 1e3)
    assert only(run, "exploding_gradients", "critical").detected_step == 404


@pytest.mark.parametrize("start", [1, 20])
def test_gradients_that_creep_up_page(start):
    run = healthy(5000)
    scale(during(run, 1, 50), "gradient_norm", np.geomspace(start, 1, 50))
    scale(during(run, 1001), "gradient_norm", np.geomspace(1, 100, 4000))
    incident = only(run, "exploding_gradients", "critical")
    assert "crept" in incident.message
    assert 1000 < incident.step < incident.detected_step


@pytest.mark.parametrize(
    ("factors", "layer"),
    [((100, 100, 100, 1), "blocks.1"), ((300, 100, 1, 1), "blocks.0"), ((1, 1, 1, 100), "head")],
)
def test_an_explosion_names_the_layer_that_backward_reached_first(factors, layer):
    run = healthy(live=True)
    scale_layers(during(run, 400), *factors)
    incident = only(run, "exploding_gradients", "critical")
    assert incident.layer == layer
    assert layer in incident.message


def test_full_batch_descent_keeps_its_direction_and_still_has_its_layer_named():
    run = healthy(live=True)
    assign(run, gradient_cosine=0.99)
    scale_layers(during(run, 400), 100, 100, 1, 1)
    assert only(run, "exploding_gradients", "critical").layer == "blocks.0"


def test_an_explosion_names_the_layer_whose_weights_jumped():
    run = healthy(live=True)
    run[349].layers["weight_norm"], run[400].layers["weight_norm"] = layers(1, 1, 1, 1), layers(1, 80, 1, 1)
    scale_layers(during(run, 400), 100, 100, 100, 100)
    assert only(run, "exploding_gradients", "critical").layer == "blocks.0"


def test_a_small_layer_explodes_unseen_in_the_whole_norm():
    run = healthy(live=True)
    scale_layers(run, 1, 0.01, 1, 1)
    scale_layers(during(run, 400, 449), 1, 200, 1, 1)
    incident = only(run, "exploding_gradients", "critical")
    assert (incident.layer, incident.step, incident.resolved_step) == ("blocks.0", 400, 479)


def test_a_layer_that_starts_at_zero_may_wake_up():
    run = healthy(live=True)
    for sample in run:
        scale_layers([sample], 1, min(1, 1e-6 * 1.2**sample.step), 1, 1)
    assert serious(run) == []


def test_a_tiny_layer_may_leap_while_the_loss_falls_fast():
    run = healthy(live=True)
    for sample in run:
        scale_layers([sample], 1, 1e-4 if sample.step < 50 else 1e-2, 1, 1)
    assert [one for one in serious(run) if one.severity == "critical"] == []


def test_experts_may_come_and_go():
    run, rng = healthy(2000, live=True), np.random.default_rng(0)
    for sample in run:
        if rng.random() < 0.9:
            sample.gradients = Layers(NAMES[:1] + NAMES[2:], sample.gradients.values[[0, 2, 3]])
            sample.without_gradient = ("blocks.0",)
    assert serious(run) == []


@pytest.mark.parametrize("power", [0.5, 1])
def test_gradients_that_pile_up_point_to_zero_grad_and_blame_no_layer(power):
    run = healthy(live=True)
    assign(during(run, 400), gradient_cosine=0.98, gradients_kept=True)
    scale(during(run, 400), "gradient_norm", np.arange(1, 402) ** power)
    incident = only(run, "exploding_gradients", "critical")
    assert (incident.step, incident.layer) == (400, None)
    assert "zero_grad()" in incident.message


def test_gradients_that_fade_with_depth_name_the_first_layers():
    run = healthy(500, live=True)
    scale_layers(run, 1e-9, 1e-6, 1e-3, 1)
    incident = only(run, "vanishing_gradients", "warning")
    assert incident.layer == "embed"
    assert "embed and blocks.0" in incident.message


def test_a_layer_whose_gradient_was_always_tiny_is_left_alone():
    run = healthy(live=True)
    scale_layers(run, 1, 1, 1e-8, 1)
    assert serious(run) == []


def test_a_layer_whose_gradient_fades_is_named_until_it_returns():
    run = healthy(1200, live=True)
    scale_layers(during(run, 300, 799), 1, 1, 1e-8, 1)
    incident = only(run, "vanishing_gradients", "warning")
    assert incident.layer == "blocks.1"
    assert incident.detected_step < 800 < incident.resolved_step < 1000


def test_the_whole_gradient_may_vanish_only_with_the_loss():
    run = healthy()
    scale(during(run, 400), "gradient_norm", 1e-7)
    assert only(run, "vanishing_gradients", "warning").step == 400
    scale(run, "loss", 0.97 ** np.arange(800))
    assert serious(run) == []


def test_opposed_gradients_warn_while_the_loss_is_stuck():
    run = healthy(1000)
    assign(run, gradient_cosine=0.0)
    assign(during(run, 100), loss=3.0)
    assign(during(run, 501, 700), gradient_cosine=-0.95)
    incident = only(run, "oscillating_gradients", "warning")
    assert (incident.step, incident.detected_step, incident.resolved_step) == (501, 550, 750)


def test_a_zigzag_that_gains_is_left_alone():
    run = healthy(400)
    assign(run, gradient_cosine=-0.95)
    scale(run, "loss", np.linspace(1, 0.5, 400))
    assert serious(run) == []
