import pytest

from tests.detectors.runs import assign, during, healthy, layers, only, scale_layers, serious


def test_dead_units_name_the_first_of_the_worst_layers_and_end_when_they_fire_again():
    run = healthy(live=True)
    assign(run[49::50], dead_units=layers(0, 0.1, 0.1, 0))
    assign(run[299:500:50], dead_units=layers(0, 0.9, 0.95, 0.1))
    incident = only(run, "dead_units", "warning")
    assert (incident.layer, incident.step, incident.resolved_step) == (
        "blocks.0",
        250,
        550,
    )  # last seen alive
    assert incident.peak == 0.95


@pytest.mark.parametrize(("share", "kinds"), [(0.55, []), (0.9, ["dead_units"])])
def test_units_that_were_always_dead_count_only_if_nearly_all_are(share, kinds):
    run = healthy(live=True)
    assign(run[49::50], dead_units=layers(0, share, 0, 0))
    assert [incident.kind for incident in serious(run)] == kinds


def test_a_layer_without_a_gradient_is_named():
    run = healthy(live=True)
    assign(during(run, 300, 699), without_gradient=("embed", "blocks.0"))
    incident = only(run, "not_learning", "warning")
    assert (incident.layer, incident.step, incident.resolved_step) == ("blocks.0", 300, 700)
    assert incident.detected_step == 500


def test_a_layer_with_a_zero_gradient_is_named():
    run = healthy(live=True)
    scale_layers(during(run, 300), 1, 1, 0, 1)
    incident = only(run, "not_learning", "warning")
    assert incident.layer == "blocks.1"
    assert "zero" in incident.message


def test_a_layer_left_out_of_the_optimizer_is_named_and_its_piled_gradient_does_not_page():
    run = healthy(live=True)
    assign(run[::50], update_ratio=layers(1e-3, 0, 1e-3, 1e-3))
    for sample in run:
        scale_layers([sample], 1, sample.step, 1, 1)
    incident = only(run, "not_learning", "warning")
    assert incident.layer == "blocks.0"
    assert "optimizer" in incident.message


def test_no_update_is_expected_at_a_rate_of_zero():
    run = healthy(live=True)
    assign(during(run, 400), learning_rate=0.0, update_ratio=layers(0, 0, 0, 0))
    assert serious(run) == []


def test_dead_units_explain_the_gradients_that_they_stop():
    run = healthy(1000, live=True)
    assign(run[299::50], dead_units=layers(0, 0, 1, 0))
    scale_layers(during(run, 300), 0, 0, 0, 1)
    assert only(run, "dead_units", "warning").layer == "blocks.1"


def test_dead_units_begin_where_the_last_window_that_found_them_alive_began():
    run = healthy(live=True)
    assign(run[99::100], new_round=True)
    assign(run[129:400:100], dead_units=layers(0, 0.1, 0.1, 0))
    assign(run[429::100], dead_units=layers(0, 0.9, 0.1, 0))
    incident = only(run, "dead_units", "warning")
    assert (incident.step, incident.detected_step) == (300, 430)
