"""Skip and rollback, against loops that leave the same updates out by hand."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlens_otel as gl
from tests.support.ranks import end, start_ranks
from tests.support.training import serve, watch
from tests.support.web import scrape

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=0.01),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 5e-3, fused=True),
}


class Job:
    def __init__(self, optimizer="fused", style="plain"):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
        self.optimizer, self.style = OPTIMIZERS[optimizer](self.model.parameters()), style
        self.scaler = torch.amp.GradScaler("cpu", 256.0, enabled=style == "scaler")

    def step(self, number, inputs=1.0, weight=1.0):
        x = torch.randn(64, 9, generator=torch.Generator().manual_seed(number))

        def closure():
            self.optimizer.zero_grad()
            self.loss = (
                weight * (self.model(inputs * x[:, :8]) - x[:, :1].abs() - 0.5 * x[:, 8:]).square().mean()
            )
            self.scaler.scale(self.loss).backward()

        if self.style == "closure":
            self.optimizer.step(closure)
        else:
            closure()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self.loss

    def state(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()["state"]))


def same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def pages(monitor):
    return [one.kind for one in monitor.incidents() if one.severity == "critical"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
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


@pytest.mark.parametrize("poison", [{"inputs": math.nan}, {"weight": 1e4}], ids=["nan", "outlier"])
def test_bad_batches_in_a_row_cost_no_rollback(poison):
    job, reference, bad = Job(), Job(), range(130, 139)
    with watch(job.model, protect="rollback") as monitor:
        for number in range(160):
            monitor.log(job.step(number, **(poison if number in bad else {})))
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
    assert first == second
    assert "under fsdp1" in first["fsdp1"]
    for engine in ("ddp", "fsdp2"):
        told = first[engine]["told"]
        assert told[0].startswith("At step 100, an update was skipped")
        assert sum("went back" in one for one in told) == 1
        assert (first[engine]["pages"], first[engine]["largest"] < 2) == (0, True)
