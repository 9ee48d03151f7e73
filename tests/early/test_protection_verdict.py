"""Protection never makes the verdict greener than the run is."""

import math

import pytest

import gradlens_otel as gl
from tests.early.jobs import Job, pages, rollbacks
from tests.support.training import serve, watch
from tests.support.web import scrape


def warnings(monitor):
    return [one for one in monitor.incidents() if one.kind == "protection_trouble"]


def test_repeated_skips_are_a_warning_on_every_surface(tmp_path):
    job = Job()
    with serve(job.model, protect="skip", store=True, directory=tmp_path) as monitor:
        for number in range(1, 121):
            monitor.log(job.step(number, weight=1e3 if number % 16 == 0 else 1))
        told, metrics = monitor.explain(), scrape(monitor.url)
    assert (told.verdict.level, told[0].cause) == ("warning", "repeated_protection")
    assert metrics.value("gradlens_incident_active", kind="protection_trouble", severity="warning") == 1
    assert metrics.value("gradlens_run_verdict", verdict="warning") == 1
    stored = gl.open_run(monitor.directory)
    assert stored.verdict.level == "warning"
    assert [(one.step, one.severity) for one in warnings(stored)] == [(16, "warning")]


@pytest.mark.parametrize(("last", "level"), [(4, "healthy"), (5, "recovered")])
def test_a_few_skips_are_no_warning_and_more_end_after_a_quiet_stretch(last, level):
    job = Job()
    with watch(job.model, protect="skip", detectors={"protection_trouble": {"steps": 40}}) as monitor:
        for number in range(1, 80):
            monitor.log(job.step(number, inputs=math.nan if number in range(3, 3 * last + 1, 3) else 1))
    assert monitor.explain().verdict.level == level


def test_in_a_streak_of_skips_neither_the_run_nor_its_checkpoint_is_called_healthy(tmp_path):
    job = Job()
    (path := tmp_path / "weights.pt").write_text("saved")
    with watch(job.model, protect="skip") as monitor:
        for number in range(103):
            monitor.log(job.step(number, weight=1e4 if number >= 100 else 1))
        monitor.checkpoint(path)
        verdict = monitor.explain().verdict
        for number in range(103, 105):
            monitor.log(job.step(number, weight=1e4))
    assert (verdict.level, verdict.checkpoint) == ("unknown", None)
    assert monitor.explain().verdict.level == "warning"


@pytest.mark.parametrize("protect", ["skip", "rollback"])
def test_two_ruined_models_are_saved_or_not_called_healthy(protect):
    first, second = Job(), Job()
    quick = {"protection_trouble": {"steps": 10}}
    with watch({"a": first.model, "b": second.model}, protect=protect, detectors=quick) as monitor:
        for number in range(135):
            monitor.log(loss := first.spiked_step(number) + second.spiked_step(number))
    if protect == "rollback":
        assert (rollbacks(monitor), loss.item() < 1, monitor.explain().verdict.level) == (1, True, "healthy")
    else:
        [warning] = warnings(monitor)
        assert ("went through after 10 skips" in warning.message, warning.resolved_step) == (True, None)


def test_giving_up_is_a_warning_beside_the_page():
    job = Job()
    with watch(job.model, protect="rollback") as monitor:
        for number in range(200):
            job.optimizer.param_groups[0]["lr"] = 5.0 if number >= 100 else 5e-3
            monitor.log(job.step(number))
    [warning] = warnings(monitor)
    assert "stopped rolling back" in warning.message
    assert (rollbacks(monitor), bool(pages(monitor)), warning.resolved_step) == (3, True, None)


def test_a_rollback_that_cannot_be_whole_is_not_made():
    job, late = Job(), Job().model[3]
    with watch(job.model, protect="rollback") as monitor:
        for number in range(130):
            if number == 100:
                job.optimizer.add_param_group({"params": late.parameters()})
            monitor.log(job.spiked_step(number))
    assert "could not be put back" in " ".join(one.message for one in monitor.incidents())
    assert (rollbacks(monitor), monitor.explain().verdict.level) == (0, "critical")


def test_a_run_that_stays_flat_after_protection_gave_up_is_not_recovering():
    job = Job()
    with watch(job.model, protect="rollback") as monitor:
        for step in range(1, 701):
            job.optimizer.param_groups[0]["lr"] = 5e-3 if step < 200 else 5.0
            monitor.log(job.step(step))
    [blow_up] = [one for one in monitor.explain() if one.incident.severity == "critical"]
    assert (blow_up.outlook, "show no recovery" in blow_up.outlook_summary) == ("ended", True)
