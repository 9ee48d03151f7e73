"""The rules, under promtool's own test runner."""

import pytest

from gradlens_otel.catalog import KINDS
from gradlens_otel.rules.alerts import render
from gradlens_otel.rules.options import RuleOptions
from tests.rules.expectations import EXPLODING, count, died, exploding, firing, silent
from tests.rules.inputs import incident, process, series

ON_HOST = "Run a on n0, from step 1234567, in layer blocks.7. It hurts."


def test_a_wrong_expectation_fails(check):
    with pytest.raises(AssertionError, match="FAILED"):
        check(incident(EXPLODING, "critical", 2, 4), silent(3))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("spike", "protection")])
def test_an_incident_fires_its_alert_alone_and_only_while_it_is_active(check, kind):
    alert, inputs, expectations = KINDS[kind], process(0, 20), silent(1, 5, 9, 11)
    for severity, first in zip(alert.severities, (2, 6), strict=False):
        inputs += incident(kind, severity, first, first + 2, rank="0", instance=severity)
        text = "Run a on n0, from step 1234567, in layer blocks.7. It hurts."
        expectations += [
            firing(first, alert.alert, text, run="a", kind=kind, severity=severity),
            count(first, 1),
        ]
    check(inputs + incident(kind, "info", 10, 12, instance="info"), expectations)


def test_an_escalated_incident_is_one_critical_alert(check):
    inputs = incident(EXPLODING, "warning", 1, 5)[:1] + incident(EXPLODING, "critical", 3, 5)
    check(inputs, [exploding(4), count(4, 1)])


def test_ranks_share_one_alert_that_names_the_first_onset(check):
    inputs = incident(EXPLODING, "critical", 1, 5, step=90) + incident(
        EXPLODING, "critical", 2, 5, step=80, layer="head", rank="3"
    )
    check(inputs, [exploding(3, "Run a, from step 80, in layer head, on rank 3. It hurts."), count(3, 1)])


def test_namespaces_with_the_same_run_name_are_kept_apart(check):
    inputs = incident(EXPLODING, "critical", 1, 5, step=90, layer="", namespace="x")
    inputs += incident(EXPLODING, "critical", 1, 5, step=80, namespace="y")
    both = exploding(3, "Run a, from step 90. It hurts.", namespace="x")
    other = exploding(3, "Run a, from step 80, in layer blocks.7. It hurts.", namespace="y")
    both["exp_alerts"] += other["exp_alerts"]
    check(inputs, [both])


def test_a_run_may_have_any_name(check):
    name = 'it\'s "50%s" of C:\\runs {{é}} `x`'
    text = f"Run {name}, from step 1234567, in layer blocks.7. It hurts."
    check(incident(EXPLODING, "critical", 1, 5, run=name), [exploding(3, text, run=name)])


def test_a_fault_seen_in_one_last_scrape_still_pages(check):
    check(incident(EXPLODING, "critical", 2, 2, end="stale"), [exploding(4), *silent(6)])


@pytest.mark.parametrize("pushed", [False, True])
@pytest.mark.parametrize("final", ["finished", "stopped"])
def test_a_clean_end_is_silent(check, final, pushed):
    check(process(0, 10, final, pushed=pushed), silent(5, 11, 16, 22, 60))


@pytest.mark.parametrize("final", ["running", "failed"])
def test_a_killed_or_crashed_run_pages_after_a_grace_and_for_hours(check, final):
    check(process(0, 10, final), [*silent(14, 372), died(16), count(16, 1), died(360)])


def test_a_pushing_run_that_is_killed_pages_as_dead_only(check):
    check(process(0, 10, pushed=True), [*silent(14, 15, 16, 18), died(21), count(21, 1)])


@pytest.mark.parametrize("pushed", [False, True])
@pytest.mark.parametrize("final", ["running", "failed"])
def test_a_restart_elsewhere_that_finishes_is_silent(check, final, pushed):
    inputs = process(0, 10, final, pushed=pushed) + process(13, 20, "finished", instance="two", pushed=pushed)
    check(inputs, silent(12, 17, 30, 60))


def test_a_late_restart_ends_the_page_and_its_own_death_pages_again(check):
    check(
        process(0, 10) + process(20, 25, instance="two"), [died(17), *silent(20, 29), died(32, last_seen=25)]
    )


def test_an_earlier_clean_end_does_not_excuse_a_death(check):
    check(process(0, 5, "finished") + process(7, 17, instance="two"), [died(24, last_seen=17)])


def test_one_killed_rank_pages_though_the_others_were_stopped(check):
    check(process(0, 10, "stopped") + process(0, 8, rank="1", instance="two"), [died(16), count(16, 1)])


def test_a_restart_with_fewer_ranks_is_silent(check):
    inputs = process(0, 10) + process(0, 10, rank="1", instance="two") + process(12, 40, instance="three")
    check(inputs, silent(17, 30))


def test_another_run_on_the_same_port_does_not_hide_a_death(check):
    check(process(0, 10) + process(11, 30, run="b"), [died(17)])


def test_a_frozen_heartbeat_is_a_stall(check):
    text = "Run a is stalled or frozen, and has not said where."
    stalled = firing(6, "GradlensRunStalled", text, run="a", kind="stall", severity="critical")
    check(process(0, 20, frozen=True), [*silent(4), stalled, count(6, 1)])


def test_a_clock_that_is_behind_is_no_stall(check):
    inputs = [
        series("gradlens_heartbeat_timestamp_seconds", "-7200+60x20", run="a"),
        series("gradlens_run_state", "1x20", run="a", state="running"),
    ]
    check(inputs, silent(6, 15))


def test_a_death_page_gives_the_exception(check):
    labels = {"run": "a", "rank": "0", "instance": "one", "exception": "KeyError", "message": "'lr'"}
    inputs = [*process(0, 10, "failed"), series("gradlens_run_failure_info", "_x10 1 stale", **labels)]
    inputs.append(
        series("gradlens_checkpoint_healthy_step", "900x10 stale", run="a", rank="0", instance="one")
    )
    check(inputs, [died(17, more=" Last healthy checkpoint: step 900. The exception was KeyError: 'lr'")])


def test_an_old_heartbeat_of_a_finished_run_is_no_stall(check):
    inputs = [
        series("gradlens_heartbeat_timestamp_seconds", "1x20", run="a"),
        series("gradlens_run_state", "1 0x19", run="a", state="running"),
    ]
    check(inputs, silent(10))


def test_only_errors_are_a_failure_of_the_monitor(check):
    inputs = [
        series("gradlens_collector_up", "0x20", run="a", collector="activations", reason="compiled"),
        series("gradlens_collector_up", "1x20", run="a", collector="weights"),
        series("gradlens_collector_up", "_x10 0x10", run="a", collector="gradients", reason="errors"),
    ]
    text = (
        "The gradients part of the monitor of run a is failing. Training goes on, but faults may go unseen."
    )
    failing = firing(16, "GradlensMonitorFailing", text, run="a", collector="gradients", severity="warning")
    check(inputs, [*silent(9, 13), failing])


@pytest.mark.parametrize(("job", "instance"), [("ml/gradlens-otel", "n1:80"), ("training", "n1:19640")])
def test_only_a_target_of_ours_that_never_answered_is_unreachable(check, job, instance):
    inputs = [
        series("up", "0x200", job=job, instance=instance),
        series("up", "0 1 0x198", job="gradlens", instance="n2:19640"),
        series("up", "0x200", job="node", instance="n1:9100"),
    ]
    text = f"No scrape of {instance} in job {job} has worked, so a run there cannot alert."
    alert = firing(16, "GradlensTargetUnreachable", text, job=job, instance=instance, severity="warning")
    check(inputs, [*silent(14), alert, count(200, 1)])


@pytest.mark.parametrize("team", ["50%", "a`b"])
def test_the_selector_and_the_waits_apply(check, tmp_path, team):
    rules = tmp_path / "rules.yml"
    rules.write_text(render(RuleOptions(selector=f'team="{team}"', died_after="1m")))
    inputs = incident(EXPLODING, "critical", 2, 4, team=team) + process(0, 10, team=team)
    inputs += incident(EXPLODING, "critical", 0, 9, step=5, team="other") + process(0, 3, run="b")
    check(inputs, [*silent(1, 9), exploding(3, ON_HOST, team=team), died(12, team=team)], rules)
