"""Which checkpoint several ranks resume from, and which incidents wait for the parent."""

from dataclasses import replace

import pytest

from gradlens_otel.checkpoints.advice import agreed, to_resume
from gradlens_otel.history.store.reader import Reader
from gradlens_otel.notes import Plan
from gradlens_otel.records import NO_VERDICT, Change, Checkpoint, Incident, Update
from gradlens_otel.supervised import held
from gradlens_otel.supervisor.resume import choose
from tests.support.training import mlp, train, watch


def saved(*steps, **last):
    found = [Checkpoint(step, f"step-{step}", True, step, "present", "state") for step in steps]
    return [*found[:-1], replace(found[-1], **last)]


@pytest.mark.parametrize(
    ("theirs", "step"),
    [
        (saved(10, 20), 20),
        (saved(10), 10),
        (saved(10, 20, file="incomplete"), 10),
        (saved(10, 20, healthy=False), 10),
    ],
)
def test_a_checkpoint_needs_the_part_of_every_rank_that_saves(theirs, step):
    assert to_resume(agreed(saved(10, 20), [theirs])).step == step


def test_a_node_that_starts_later_gets_the_choice_of_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    model, choices = mlp(), []
    with watch(model, run="job", store=True, directory=str(tmp_path)) as monitor:
        for number in range(3):
            train(model, monitor, 5)
            (tmp_path / f"{number}.bin").write_text("weights")
            monitor.checkpoint(tmp_path / f"{number}.bin")
            monitor._session.worker.store_now(30)
            choices.append(choose(Reader(monitor.directory / "rank-0.sqlite")).step)
    assert choices == [5, 5, 15]  # but a choice does not outlast a run that goes on


def test_trouble_that_brings_no_restart_alerts_in_the_end(monkeypatch):
    incidents = held.HeldIncidents(Plan("", 0, restart_on=["blowup"]))
    rise = Change(Incident("loss_divergence", "critical", 5, 9, "", number=1), True, NO_VERDICT)
    stall = rise._replace(incident=replace(rise.incident, kind="stall", number=2))
    ended = rise._replace(incident=replace(rise.incident, resolved_step=40), news=False)
    assert incidents.passed(Update((), [rise, stall])).changes == [stall]
    monkeypatch.setattr(held, "HOLD_SECONDS", 0)
    assert incidents.passed(Update((), [])).changes == [rise]
    assert incidents.passed(Update((), [ended])).changes == [ended]
