"""What holds for any run, whatever the detectors make of it."""

import json
import math
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from gradlens_otel.detectors.detection import Detection
from tests.detectors.runs import assign, during, healthy, judged, scale, serious

SEEDED = settings(max_examples=20, derandomize=True, deadline=None, database=None)
SEEDS = st.integers(0, 2**32)
FAULT = st.tuples(
    st.sampled_from(["loss", "gradient_norm", "step_seconds"]),
    st.integers(1, 700),
    st.sampled_from([0, 3, 30, 300]),
    st.sampled_from([0.0, 1e-9, 0.3, 3.0, 1e3, math.inf, math.nan]),
)


@st.composite
def runs(draw):
    run = healthy(seed=draw(SEEDS))
    for figure, first, length, factor in draw(st.lists(FAULT, min_size=1, max_size=4)):
        scale(during(run, first, first + length), figure, factor if figure != "step_seconds" else 3)
    return run


def outline(incidents, shift=0):
    return [(one.kind, one.severity, one.step - shift, one.detected_step - shift) for one in incidents]


@SEEDED
@given(runs())
def test_the_news_adds_up_to_the_incidents_and_a_kind_is_open_once(run):
    detection, latest = Detection(), {}
    for sample in run:
        for incident in detection.observe(sample):
            assert incident.number not in latest or latest[incident.number].resolved_step is None
            latest[incident.number] = incident
        open_kinds = [one.kind for one in latest.values() if one.resolved_step is None]
        assert len(open_kinds) == len(set(open_kinds))
    incidents = detection.incidents()
    assert outline(incidents) == outline(latest.values())
    assert [one.number for one in incidents] == list(range(1, len(incidents) + 1))
    assert all(1 <= one.step <= one.detected_step <= (one.resolved_step or len(run)) for one in incidents)


@SEEDED
@given(runs(), st.integers(1, 800))
def test_looking_at_a_judge_changes_nothing(run, every):
    detection = Detection()
    for sample in run:
        detection.observe(sample)
        if sample.step % max(every, 20) == 0:
            json.dumps(detection.state())
            detection.incidents()
    assert repr(detection.incidents()) == repr(judged(run))


@SEEDED
@given(runs(), st.integers(1, 10**9))
def test_the_first_steps_number_does_not_matter(run, shift):
    later = [replace(sample, step=sample.step + shift) for sample in run]
    assert outline(judged(later), shift) == outline(judged(run))


@SEEDED
@given(SEEDS, st.floats(1e-3, 1e3), st.floats(1e-3, 1e3))
def test_a_healthy_run_is_quiet_in_any_units(seed, loss, norm):
    run = healthy(seed=seed)
    scale(run, "loss", loss)
    scale(run, "gradient_norm", norm)
    assert serious(run) == []


@SEEDED
@given(runs(), st.integers(1, 750), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_loss_that_stays_nonfinite_always_pages(run, first, value):
    assign(during(run, first), loss=value)
    assert any(one.severity == "critical" and one.resolved_step is None for one in judged(run))
