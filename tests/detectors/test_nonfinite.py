from math import inf, nan

import pytest

from gradlens_otel.records import Origin
from tests.detectors.runs import assign, during, healthy, judged, only, serious


def skip(samples, scale):
    for sample in samples:
        assign([sample], skipped=True, gradient_norm=None, gradients=None, loss_scale=scale)
        scale /= 2


def test_a_scalers_search_and_its_occasional_skips_are_nothing():
    run = healthy(3000, live=True)
    skip(during(run, 1, 12), 2.0**16)
    for step in range(100, 3000, 100):
        skip(during(run, step, step + 1), 32.0)
    assert judged(run) == []


def test_a_streak_of_skips_pages():
    run = healthy(live=True)
    skip(during(run, 400, 409), 2.0**16)
    incident = only(run, "nonfinite", "critical")
    assert (incident.step, incident.detected_step, incident.resolved_step) == (400, 407, 429)


def test_a_collapsing_scale_pages_without_a_streak():
    run = healthy(live=True)
    skip(run[399:480:5], 2.0**20)
    assert "scale collapsed" in only(run, "nonfinite", "critical").message


@pytest.mark.parametrize(
    ("source", "words"),
    [("weight", "weights of"), ("input", "input of"), ("forward", "output of"), ("backward", "pass of")],
)
def test_the_first_origin_is_named_and_not_the_last_layer_infected(source, words):
    run = healthy(live=True)
    assign(during(run, 400), loss=nan, gradient_norm=nan, origin=Origin("weight", "embed"))
    run[399].origin = Origin(source, "blocks.1")
    incident = only(run, "nonfinite", "critical")
    assert (incident.layer, incident.step, incident.detected_step) == ("blocks.1", 400, 402)
    assert f"{words} blocks.1" in incident.message


def test_ruined_weights_page_at_once_and_say_when_the_evidence_is_gone():
    run = healthy(live=True)
    assign(during(run, 2), nonfinite_weights=True)
    incident = only(run, "nonfinite", "critical")
    assert (incident.detected_step, incident.layer) == (2, None)
    assert "evidence" in incident.message


def test_one_bad_loss_that_the_run_survives_is_a_warning():
    run = healthy()
    run[399].loss = nan
    assert only(run, "nonfinite", "warning").resolved_step == 420


def test_in_a_log_infinite_norms_are_taken_for_skips_until_they_last():
    run = healthy()
    assign(during(run, 1, 12) + during(run, 400, 402), gradient_norm=inf)
    assert serious(run) == []
    assign(during(run, 600), gradient_norm=inf)
    assert only(run, "nonfinite", "critical").step == 600
