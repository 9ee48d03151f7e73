"""Skip and rollback, against loops that leave the same updates out by hand."""

import json
import math
from pathlib import Path

import pytest
from torch import nn

import gradlens_otel as gl
from tests.early.jobs import Job, pages, same
from tests.support.device import fake_device
from tests.support.ranks import end, start_ranks
from tests.support.training import serve, watch
from tests.support.web import scrape


@pytest.mark.parametrize("optimizer", ["sgd", "fused", "filling", "lookahead"])
@pytest.mark.parametrize("style", ["plain", "closure", "scaler"])
@pytest.mark.parametrize("poison", [{"inputs": math.nan}, {"weight": 1e4}], ids=["nan", "outlier"])
def test_a_skipped_batch_might_never_have_come(optimizer, style, poison):
    job, reference = Job(optimizer, style), Job(optimizer, style)
    with watch(job.model, protect="skip") as monitor:
        for number in range(40):
            monitor.log(job.step(number, **(poison if number == 30 else {})))
    for number in (*range(30), *range(31, 40)):
        reference.step(number)
    same(job.state(), reference.state())
    assert pages(monitor) == []


@pytest.mark.parametrize("optimizer", ["fused", "fused_sgd"])
@pytest.mark.parametrize("style", ["plain", "closure", "scaler"])
@pytest.mark.parametrize("poison", [{"inputs": math.nan}, {"weight": 1e4}], ids=["nan", "outlier"])
def test_a_fused_optimizer_skips_while_the_device_lags(optimizer, style, poison, monkeypatch):
    job, reference, device = Job(optimizer, style), Job(optimizer, style), fake_device(monkeypatch)
    with watch(job.model, protect="skip") as monitor:
        for number in range(40):
            device.lagging = number >= 25  # from here on nothing reaches the host, so a wait would not end
            monitor.log(job.step(number, **(poison if number == 30 else {})))
        device.catch_up()
        device.lagging = False
    for number in (*range(30), *range(31, 40)):
        reference.step(number)
    same(job.state(), reference.state())
    assert (device.waits, pages(monitor), hasattr(job.optimizer, "found_inf")) == ([], [], False)
    by_the_scaler = style == "scaler" and "inputs" in poison
    assert [one.step for one in monitor.incidents() if one.kind == "protection"] == [31] * (not by_the_scaler)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_scalers_ordinary_overflow_changes_no_bit(on_device, monkeypatch):
    job, reference = Job(style="scaler", scale=2.0**127), Job(style="scaler", scale=2.0**127)
    if on_device:
        fake_device(monkeypatch)
    with watch(job.model, protect="skip") as monitor:
        for number in range(20):
            monitor.log(job.step(number, weight=30))
            reference.step(number, weight=30)
    assert 0 < job.state()[1][0]["step"] < 20
    same(job.state(), reference.state())


def test_a_first_step_of_fused_sgd_leaves_no_garbage_in_its_momentum(monkeypatch):
    job, reference, _ = Job("fused_sgd"), Job("fused_sgd"), fake_device(monkeypatch)
    with watch(job.model, protect="skip") as monitor:
        monitor.log(job.step(0, inputs=math.nan))
        monitor.log(job.step(1))
    reference.step(1)
    same(job.state(), reference.state())


@pytest.mark.parametrize("poison", [{"inputs": math.nan}, {"weight": 1e4}], ids=["nan", "outlier"])
def test_bad_batches_in_a_row_cost_no_rollback(poison):
    job, reference, bad = Job(), Job(), range(130, 139)
    with watch(job.model, protect="rollback") as monitor:
        for number in range(160):
            monitor.log(job.step(number, **(poison if number in bad else {})))
    for number in range(160):
        if number not in bad:
            reference.step(number)
    same(job.state(), reference.state())
    assert pages(monitor) == []


def test_weights_that_became_nan_are_put_back():
    job = Job()
    with watch(job.model, protect="rollback") as monitor:
        for number in range(160):
            if number == 130:
                job.model[0].weight.data[0, 0] = math.nan
            monitor.log(loss := job.step(number))
    assert (pages(monitor), loss.item() < 0.5) == ([], True)


@pytest.mark.parametrize(("streak", "paged"), [(12, []), (13, ["nonfinite"])])
def test_a_long_streak_of_nan_batches_pages(streak, paged):
    job = Job()
    with watch(job.model, protect="skip") as monitor:
        for number in range(80):
            monitor.log(job.step(number, inputs=math.nan if 50 <= number < 50 + streak else 1.0))
    assert pages(monitor) == paged


def test_a_healthy_run_is_left_alone():
    job, reference = Job(), Job()
    with watch(job.model, protect="rollback") as monitor:
        for number in range(300):
            monitor.log(job.step(number))
    for number in range(300):
        reference.step(number)
    same(job.state(), reference.state())
    assert [one for one in monitor.incidents() if one.kind == "protection"] == []


def test_a_rollback_gives_an_earlier_state_whole_keeps_the_rate_and_is_counted():
    job, states = Job(), {}
    with serve(job.model, protect="rollback") as monitor:
        for number in range(1, 261):
            job.optimizer.param_groups[0]["lr"] = rate = 5.0 if 200 <= number < 202 else 5e-3 - number * 1e-6
            monitor.log(loss := job.step(number))
            states[number] = job.state()
            assert job.optimizer.param_groups[0]["lr"] == rate
        monitor.get_stats()
        counted = scrape(monitor.url).value("gradlens_protection_actions_total", action="rollback")
    counts = {number: int(state[1][0]["step"]) for number, state in states.items()}
    [back] = [number for number in range(2, 261) if counts[number] < counts[number - 1]]
    assert counts[back] < 200 < back < 215
    same(states[back], states[counts[back]])
    assert (counted, pages(monitor), loss.item() < 0.5) == (1, [], True)
    assert any(f"weights of step {counts[back]}" in one.message for one in monitor.incidents())


@pytest.mark.parametrize("protect", ["skip", "rollback"])
def test_a_fault_that_stays_pages_in_the_end(protect):
    job = Job()
    with watch(job.model, protect=protect) as monitor:
        for number in range(1, 400):
            job.optimizer.param_groups[0]["lr"] = 5.0 if number >= 200 and protect == "rollback" else 5e-3
            monitor.log(job.step(number, inputs=math.nan if number >= 200 and protect == "skip" else 1.0))
    assert pages(monitor)
    assert sum("went back" in one.message for one in monitor.incidents()) <= 3


def test_a_planned_change_is_neither_skipped_nor_undone():
    job, reference = Job(), Job()
    with watch(job.model, protect="rollback") as monitor:
        for number in range(200):
            if number == 150:
                monitor.rebaseline()
            monitor.log(job.step(number, weight=1 if number < 150 else 100))
    for number in range(200):
        reference.step(number, weight=1 if number < 150 else 100)
    same(job.state(), reference.state())


def test_snapshots_that_cannot_fit_are_refused_at_the_start():
    with pytest.raises(gl.SettingError, match=r"needs 24 MB .* may use 10 MB"):
        watch(nn.Linear(1000, 1000), protect="rollback", protect_megabytes=10)


@pytest.mark.extended
def test_ranks_decide_alike_or_the_setting_is_refused(tmp_path):
    ranks = start_ranks(2, [str(Path(__file__).with_name("ranks.py"))], tmp_path)
    try:
        assert [one.wait(200) for one in ranks] == [0, 0], (tmp_path / "0.log").read_text()
    finally:
        end(ranks)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for name in ("ddp", "fsdp2", "ddp, flagged", "fsdp2, flagged"):  # only rank 1 has the bad batch
        told = second[name]["told"]
        told[0], _, rows = told[0].partition(" In the batch of step 100 on rank 1, ")
        assert "not finite in argument 0" in rows
    assert first == second
    assert "under fsdp1" in first["fsdp1"]
    assert first["joins"]
    assert (tmp_path / "0.log").read_text().count("protect is off, since under join()") == 1
    for engine in ("ddp", "fsdp2", "ddp, flagged", "fsdp2, flagged"):
        told = first[engine]["told"]
        assert told[0].startswith("At step 100, an update was skipped")
        assert sum("went back" in one for one in told) == 1
        assert (first[engine]["pages"], first[engine]["largest"] < 2) == (0, True)
