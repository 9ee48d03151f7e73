import re

import numpy as np
import pytest

from gradlens_otel.detectors.detection import Detection
from gradlens_otel.records import Activity, Sample
from tests.detectors.runs import during, healthy, only, scale, serious

MIB = 2**20


def test_slower_steps_warn_until_they_are_quick_again():
    run = healthy()
    scale(during(run, 401, 592), "step_seconds", 1.4)
    incident = only(run, "slowdown", "warning")
    assert (incident.step, incident.detected_step, incident.resolved_step) == (401, 432, 608)
    assert "1.4x" in incident.message


def paced(seconds, steps=6000):
    noise = np.random.default_rng(0).lognormal(0, 0.05, steps)
    return [Sample(step, step_seconds=seconds(step) * noise[step]) for step in range(1, steps)]


@pytest.mark.parametrize("every", [3, 10, 17, 25, 50, 100, 270, 1000])
def test_an_evaluation_that_was_always_there_is_no_slowdown(every):
    assert serious(paced(lambda step: 0.5 if step % every else 200)) == []


def test_lone_slow_steps_are_no_slowdown():
    assert serious(paced(lambda step: 600 if step in (400, 420, 430, 450, 2000, 2100, 2300) else 0.5)) == []


@pytest.mark.parametrize("share", [0.003, 0.03, 0.1])
def test_hiccups_that_were_always_there_are_no_slowdown(share):
    hiccups = np.random.default_rng(1).random(6000) < share
    assert serious(paced(lambda step: 15 if hiccups[step] else 0.5)) == []


@pytest.mark.parametrize("every", [2, 4, 18, 32, 100])
@pytest.mark.parametrize("waited_before", [0, 0.4])
def test_a_slowdown_in_bursts_warns_until_it_ends(every, waited_before):
    def seconds(step):
        wait = 3 * waited_before + 0.2 if 1000 < step <= 2000 else waited_before
        return 0.1 + (0 if step % every else every * wait)

    incident = only(paced(seconds), "slowdown", "warning")
    slack = 2 * max(16, every)
    assert abs(incident.step - 1000) <= slack
    assert incident.detected_step <= 1000 + 4 * slack
    assert 2000 < incident.resolved_step <= 2000 + 3 * slack
    assert 2.4 < float(re.search(r"take ([\d.]+)x as long on average", incident.message)[1]) < 4


def test_bursts_that_cost_next_to_nothing_are_no_slowdown():
    assert serious(paced(lambda step: 0.002 if step > 500 and step % 4 == 0 else 0.0005)) == []


def test_a_pace_in_bursts_becomes_the_usual_one():
    run = paced(lambda step: 9 if step > 160 and step % 4 == 0 else 1)
    assert 2160 <= only(run, "slowdown", "warning").resolved_step <= 2200


def test_a_slower_pace_becomes_the_usual_one():
    run = [Sample(step, step_seconds=1.0 if step <= 160 else 2.0) for step in range(1, 5000)]
    assert 2160 <= only(run, "slowdown", "warning").resolved_step <= 2200


def memory(figure, mebibytes, steps=3000):
    return [Sample(step, figures={figure: mebibytes(step) * MIB}) for step in range(1, steps)]


@pytest.mark.parametrize(
    ("figure", "word"), [("host_memory_bytes", "Host"), ("device_memory_bytes", "Device")]
)
@pytest.mark.parametrize("leak", [0.1, 5])
def test_a_leak_warns_under_a_sawtooth(figure, word, leak):
    run = memory(figure, lambda step: 1000 + leak * step + 50 * (step % 7), 5000)
    assert only(run, "memory_growth", "warning").message.startswith(word)


def test_a_leak_in_a_quick_loop_is_found_from_eight_readings():
    run = memory("host_memory_bytes", lambda step: 1000 + step / 4)[::300]
    assert only(run, "memory_growth", "warning").detected_step == run[7].step


@pytest.mark.parametrize(
    "mebibytes",
    [
        lambda step: 1000 + 20 * min(step, 60),
        lambda step: 1000 + 3000 * (step > 500),
        lambda step: 1000 + step / 100,
    ],
    ids=["a cache fills", "a first checkpoint", "too little to matter"],
)
def test_growth_that_is_no_leak(mebibytes):
    assert serious(memory("host_memory_bytes", mebibytes)) == []


def workers(mebibytes, host=2000):
    return [
        Sample(step, figures={"host_memory_bytes": host * MIB, "worker_memory_bytes": mebibytes(step) * MIB})
        for step in range(1, 5000)
    ]


@pytest.mark.parametrize("mebibytes", [lambda step: step / 4, lambda step: 3 * step + 50 * (step % 7)])
def test_a_leak_in_the_workers_is_called_theirs(mebibytes):
    assert "of the worker processes" in only(workers(mebibytes), "memory_growth", "warning").message


@pytest.mark.parametrize(
    ("mebibytes", "host"),
    [
        (lambda step: 2 * (step % 200), 2000),
        (lambda step: 20 * (step % 100), 2000),
        (lambda step: 3000 * (1 - 0.98**step), 2000),
        (lambda step: step / 4, 50_000),
    ],
    ids=["new in each epoch", "in short epochs", "levelling off", "little beside the rest"],
)
def test_workers_that_do_not_leak(mebibytes, host):
    assert serious(workers(mebibytes, host)) == []


def test_workers_that_gave_their_memory_back_may_take_as_much_again():
    incident = only(workers(lambda step: 2 * (step % 600)), "memory_growth", "warning")
    assert incident.detected_step < 600 <= incident.resolved_step < 640


def test_a_stall_gives_the_phase_and_the_line_and_ends_with_progress():
    detection, waiting = Detection(), Activity("data", False, 100.0, "train.py:41 in main")
    detection.observe(Sample(7, 1.0))
    assert not detection.tick(700, waiting)
    (stall,) = detection.tick(701, waiting)
    assert (stall.kind, stall.severity, stall.step) == ("stall", "critical", 7)
    assert stall.message == "No progress for 10 minutes after step 7, in phase data, at train.py:41 in main."
    assert not detection.tick(900, waiting)
    detection.observe(Sample(8, 1.0))
    (ended,) = detection.tick(901, Activity("train", False, 901.0))
    assert (ended.number, ended.resolved_step, ended.peak) == (stall.number, 8, 800)


def test_a_stall_ends_at_the_first_step_made_after_it():
    detection = Detection(stall_after=10)
    detection.tick(11, Activity("train", False, 0.0))
    assert not detection.observe(Sample(7, 1.0, step_seconds=0.1, time=0.0))  # it was still on its way
    (ended,) = detection.observe(Sample(8, 1.0, step_seconds=12.0, time=12.0))
    assert ended.resolved_step == 8
    assert not detection.tick(13, Activity("train", False, 12.0))


def test_a_declared_phase_has_a_longer_limit_but_still_pages():
    detection, saving = Detection(stall_after=10), Activity("checkpoint", True, 0.0)
    assert not detection.tick(60, saving)
    assert "checkpoint" in detection.tick(61, saving)[0].message


def test_the_limit_follows_the_longest_undeclared_gap():
    detection = Detection()
    for now, declared in ((0, True), (3000, False), (3500, False)):
        detection.tick(now, Activity("train", declared, now))
    assert detection.stall_limit == 2500


def test_a_pause_is_neither_a_stall_nor_a_gap():
    detection = Detection()
    assert not detection.tick(1e6, Activity("paused", False, 0.0))
    assert not detection.tick(1e6 + 5, Activity("train", False, 0.0))
    assert not detection.tick(1e6 + 6, Activity("train", False, 1e6 + 6))
    assert detection.stall_limit == 600


def limits_after(*gaps):
    detection, now, limits = Detection(), 0.0, []
    detection.tick(now, Activity("train", False, now))
    for gap in gaps:
        now += gap
        detection.tick(now, Activity("train", False, now))
        limits.append(detection.stall_limit)
    return limits


def test_a_stall_raises_no_limit_until_it_is_a_habit():
    assert limits_after(3000, 1, 9000, 1, 30000) == [600] * 5
    assert limits_after(3000, 1, 3100, 1, 2900) == [600] * 4 + [5 * 2900]


def test_a_long_gap_is_forgotten():
    limits = limits_after(500, *[100] * 600)
    assert (limits[400], limits[-1]) == (2500, 600)
