import numpy as np
import pytest

from gradlens_otel.records import Sample
from tests.detectors.runs import assign, during, healthy, judged, only, scale, serious


@pytest.mark.parametrize("live", [False, True])
def test_a_healthy_run_has_no_incident(live):
    assert judged(healthy(3000, live=live)) == []


@pytest.mark.parametrize(("figure", "words"), [("loss", "loss"), ("gradient_norm", "gradient norm")])
@pytest.mark.parametrize("length", [1, 4])
def test_a_spike_is_info_however_high(figure, words, length):
    run = healthy()
    scale(during(run, 400, 399 + length), figure, 1e6)
    (spike,) = judged(run)
    assert (spike.kind, spike.severity, spike.step, spike.resolved_step) == (
        "spike",
        "info",
        400,
        400 + length,
    )
    assert spike.peak == max(getattr(sample, figure) for sample in run)
    assert f"The {words} spiked" in spike.message


def test_a_loss_that_stays_high_has_an_onset_a_peak_and_an_end():
    run = healthy()
    scale(during(run, 400, 449), "loss", 2)
    run[419].loss = 50.0
    incident = only(run, "loss_divergence", "critical")
    assert (incident.step, incident.detected_step, incident.resolved_step) == (400, 404, 479)
    assert (incident.peak, incident.peak_step) == (50.0, 420)


def test_a_relapse_is_the_same_incident():
    run = healthy()
    for first in (400, 430, 460):
        scale(during(run, first, first + 9), "loss", 2)
    assert only(run, "loss_divergence", "critical").resolved_step >= 499


def test_a_huge_spike_does_not_hide_what_follows():
    run = healthy()
    run[379].loss = 1e9
    scale(during(run, 400, 420), "loss", 1.6)
    assert only(run, "loss_divergence", "critical").detected_step == 404


def test_a_falling_loss_is_held_against_where_it_is_now():
    run = healthy(300)
    scale(run, "loss", np.geomspace(3, 1, 300))
    scale(during(run, 200, 220), "loss", 1.6)
    assert only(run, "loss_divergence", "critical").detected_step < 210


def test_a_loss_that_creeps_up_pages():
    run = healthy(6000)
    scale(during(run, 1001), "loss", np.geomspace(1, 2, 5000))
    incident = only(run, "loss_divergence", "critical", loss_plateau=False)
    assert "crept" in incident.message
    assert 1000 < incident.step < 2500


def test_a_negative_loss_can_diverge():
    run = healthy()
    for sample in run:
        sample.loss -= 10 if sample.step < 400 else 7
    assert only(run, "loss_divergence", "critical").step == 400


def test_a_run_that_diverges_from_its_first_step_pages():
    assert only([Sample(step, 3.0**step) for step in range(1, 15)], "loss_divergence", "critical").step == 4


def test_a_tiny_loss_may_bounce():
    run = healthy(1500)
    scale(run, "loss", np.maximum(0.97 ** np.arange(1500), 1e-6))
    scale(during(run, 1200, 1260), "loss", 500)
    scale(during(run, 1200, 1260), "gradient_norm", 5)
    assert serious(run) == []


def test_a_warm_restart_may_raise_the_loss_but_a_new_high_rate_may_not():
    run = healthy(1000)
    assign(during(run, 500, 799), learning_rate=1e-5)
    scale(during(run, 800), "loss", 1.8)
    assert serious(run) == []
    assign(during(run, 800), learning_rate=0.1)
    assert only(run, "loss_divergence", "critical").step == 800


def test_a_loss_that_is_suddenly_too_good_warns_and_then_settles():
    run = healthy(1200)
    scale(during(run, 500), "loss", 0.3)
    incident = only(run, "loss_collapse", "warning")
    assert (incident.step, incident.detected_step, incident.resolved_step) == (500, 504, 999)
    assert incident.peak == min(sample.loss for sample in run[:999])


def test_a_rate_drop_explains_a_falling_loss():
    run = healthy(1200)
    scale(during(run, 500), "loss", 0.3)
    assign(during(run, 500), learning_rate=1e-4)
    assert serious(run) == []


def test_a_plateau_warns_until_the_loss_falls_again():
    run = healthy(3000)
    assign(during(run, 300), loss=2.3)
    scale(during(run, 2501), "loss", np.linspace(1, 0.8, 500))
    incident = only(run, "loss_plateau", "warning")
    assert 300 <= incident.step < 600
    assert incident.detected_step >= 1300
    assert 2500 < incident.resolved_step < 3000


def test_a_flat_loss_at_the_end_of_the_schedule_is_no_plateau():
    run = healthy(3000)
    assign(during(run, 300), loss=2.3, learning_rate=1e-6)
    assert serious(run) == []
