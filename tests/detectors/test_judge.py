import json
import pickle
import re
from dataclasses import fields
from math import nan
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradlens_otel.config import SettingError
from gradlens_otel.detectors.baselines.freeze import SETTLE
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.detectors.incident_tracker import KEPT
from gradlens_otel.detectors.kinds.slowdown import Slowdown
from gradlens_otel.detectors.settings import DETECTORS
from gradlens_otel.detectors.task import TaskSettings
from gradlens_otel.guard import Health
from gradlens_otel.records import Activity, Sample
from tests.detectors.runs import assign, during, healthy, judged, layers, only, scale, scale_layers, serious


def blow_up():
    run = healthy(live=True)
    scale_layers(during(run, 400, 449), 100, 100, 1, 1)
    scale(during(run, 410, 499), "loss", 5)
    return run


def test_one_fault_makes_one_page_which_lasts_until_its_last_symptom_ends():
    page, follower = judged(blow_up())
    assert (page.kind, page.severity, page.resolved_step) == ("exploding_gradients", "critical", 529)
    assert (follower.kind, follower.severity) == ("loss_divergence", "info")


def test_ruined_weights_page_even_after_their_cause_did():
    run = blow_up()
    assign(during(run, 430), loss=nan, gradient_norm=nan, nonfinite_weights=True)
    assert [incident.kind for incident in serious(run)] == ["exploding_gradients", "nonfinite"]


def test_observe_gives_each_opening_escalation_and_end_once():
    run, detection = healthy(), Detection()
    assign(during(run, 400, 409), loss=nan)
    news = [
        (sample.step, incident.number, incident.severity, incident.resolved_step)
        for sample in run
        for incident in detection.observe(sample)
    ]
    assert news == [(400, 1, "warning", None), (402, 1, "critical", None), (429, 1, "critical", 429)]


def test_the_baseline_is_frozen_until_a_new_level_has_held_for_long():
    run = healthy(2500)
    scale(during(run, 400), "gradient_norm", 30)
    scale(during(run, 2300), "gradient_norm", 30)
    first, second = serious(run)
    assert 400 + SETTLE <= first.resolved_step < 2000
    assert (second.kind, second.step) == ("exploding_gradients", 2300)


def test_a_level_that_keeps_rising_never_becomes_the_baseline():
    run = healthy(3000)
    for sample in during(run, 400):
        sample.gradient_norm = 30 * 1.01 ** (sample.step - 400)
    assert only(run, "exploding_gradients", "critical").resolved_step is None


def test_rebaseline_ends_incidents_and_the_detectors_arm_again():
    run, detection = healthy(), Detection()
    scale(during(run, 400), "loss", 3)
    scale(during(run, 650), "loss", 3)
    judged(run[:420], detection)
    assert [incident.resolved_step for incident in detection.rebaseline()] == [420]
    assert [incident.step for incident in serious(run[420:], detection)] == [400, 650]


def test_a_detector_can_be_switched_off():
    assert only(blow_up(), "loss_divergence", "critical", exploding_gradients=False).step == 410
    assert judged(blow_up(), **dict.fromkeys(DETECTORS, False)) == []
    assert not Detection({"stall": False}).tick(1e9, Activity("train", False, 0.0))


def test_a_detector_is_woken_by_a_figure_that_first_comes_late():
    detection = Detection()
    for step in range(1, 201):
        detection.observe(Sample(step, gradient_norm=1.0, gradient_cosine=None if step <= 100 else -0.9))
    assert [(one.kind, one.step) for one in detection.incidents()] == [("oscillating_gradients", 101)]


def test_a_limit_on_the_loss_needs_no_other_metric():
    detection = Detection(task_settings=TaskSettings(limits={"loss": {"above": 2}}))
    assert [one.kind for one in detection.observe(Sample(1, 3.0))] == ["limit_crossed"]


def test_a_threshold_can_be_changed():
    run = blow_up()
    assert (
        only(run, "exploding_gradients", "critical", exploding_gradients={"patience": 2}).detected_step == 401
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"spikes": False}, "Did you mean 'spike'"),
        ({"slowdown": {"facter": 2}}, "Did you mean 'factor'"),
        ({"slowdown": {"factor": 0.5}}, "slowdown.factor must be above 1"),
        ({"slowdown": {"steps": 2.5}}, "whole number"),
        ({"dead_units": {"share": 50}}, "at most 1"),
        ({"spike": "off"}, "true, false or a table"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(overrides, words):
    with pytest.raises(SettingError, match=words):
        Detection(overrides)


def test_the_manual_gives_every_threshold_with_its_default():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `(\w+)\.(\w+)` \| ([\d.,e-]+) \|", manual, re.MULTILINE)
    assert {(kind, name): float(value.replace(",", "")) for kind, name, value in listed} == {
        (kind, field.name): field.default
        for kind, detector in DETECTORS.items()
        for field in fields(detector)
    }


def test_memory_is_bounded_and_a_page_outlasts_many_spikes():
    run, detection = healthy(60_000), Detection({"loss_plateau": False})
    scale(during(run, 400, 420), "loss", 5)
    scale(run[1000::20], "gradient_norm", 100)
    judged(run[:30_000], detection)
    half_way = len(pickle.dumps(detection))
    incidents = judged(run[30_000:], detection)
    assert len(pickle.dumps(detection)) < 1.05 * half_way
    assert (len(incidents), incidents[0].severity, incidents[-1].step) == (KEPT, "critical", 59_981)


def test_a_restored_judge_knows_the_baseline_at_once():
    run, before, after = blow_up(), Detection(), Detection()
    run[199].loss *= 10
    judged(run[:399], before)
    after.restore(json.loads(json.dumps(before.state(), allow_nan=False)))
    assert judged(run[399:], after) == judged(run[399:], before)
    assert [(incident.number, incident.layer) for incident in serious([], after)] == [(2, "blocks.0")]


def test_trouble_that_outlasts_a_restart_is_found_again():
    run, before, after = blow_up(), Detection(), Detection()
    judged(run[:420], before)
    after.restore(before.state())
    ended, found = serious(run[420:], after)
    assert (ended.resolved_step, found.detected_step) == (420, 425)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("ledger"),
        lambda state: state["baselines"]["losses"].update(median="x"),
        lambda state: state["baselines"]["losses"].update(values=[]),
        lambda state: state["baselines"]["gradients"].update(values=[None] * 300),
        lambda state: state["baselines"]["layers"].update(median=["1.0"]),
        lambda state: state["baselines"].update(peak_rate=None),
        lambda state: state["ledger"].update(count=None),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage):
    run, detection = blow_up(), Detection()
    judged(run[:399], detection)
    state = detection.state()
    damage(state)
    with pytest.raises((KeyError, TypeError, ValueError)):
        detection.restore(state)
    assert judged(run[399:], detection) == judged(run)


def test_a_broken_detector_is_switched_off_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(Slowdown, "on_step", lambda *_: 1 / 0)
    health = Health()
    assert [incident.step for incident in serious(blow_up(), Detection(health=health))] == [400]
    assert [(guard.name, guard.enabled) for guard in health.guards] == [("detector_slowdown", False)]


FIGURE = st.none() | st.floats() | st.sampled_from([0.0, 1.0, 5e-324, 1.7e308, -1.7e308])
NORMS = st.none() | st.tuples(*[st.sampled_from([0.0, 1e-300, 1e-9, 1.0, 1e9, 1e200])] * 4)


@pytest.mark.filterwarnings("error")
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([1, 6, 40, 130]), FIGURE, FIGURE, FIGURE, NORMS), max_size=8))
def test_no_figures_raise_or_spoil_the_state(stretches):
    detection, step = Detection(), 0
    for length, loss, norm, other, norms in stretches:
        by_layer = norms and layers(*norms)
        for _ in range(length):
            step += 1
            sample = Sample(step, loss, norm, other, other, gradients=by_layer, gradient_cosine=other)
            sample.layers = {"update_ratio": by_layer, "weight_norm": by_layer} if by_layer else {}
            detection.observe(sample)
    assert all(incident.step <= incident.detected_step for incident in detection.incidents())
    Detection().restore(json.loads(json.dumps(detection.state())))
