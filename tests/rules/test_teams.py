"""What a team on call needs of the rules: routing, links, crash loops, and outages of Prometheus itself."""

import pytest
import yaml

from tests.rules.expectations import EXPLODING, count, died, exploding, firing, silent
from tests.rules.inputs import incident, process, series
from tests.support.stack import SHIPPED_RULES


def test_a_teams_label_reaches_one_alert_though_pods_differ(check):
    inputs = []
    for rank in "01":
        pod = {"rank": rank, "pod": f"p{rank}", "instance": rank, "team": "speech", "job": "ml"}
        inputs += process(0, 10, **pod) + incident(EXPLODING, "critical", 2, 4, **pod)
    text = "Run a on n0, from step 1234567, in layer blocks.7. It hurts."
    ours = {"team": "speech", "job": "ml"}
    check(inputs, [exploding(3, text, **ours), count(3, 1), died(17, **ours), count(17, 1)])


def test_a_run_of_the_same_name_in_another_job_is_no_restart(check):
    check(process(0, 10, job="x") + process(5, 30, job="y", instance="two"), [died(17, job="x")])


def test_a_page_gives_the_cause_and_links_to_the_incidents_time(check):
    labels = {"run": "a", "rank": "0", "kind": EXPLODING}
    inputs = incident(EXPLODING, "critical", 40, 50)
    inputs.append(series("gradlens_incident_start_timestamp_seconds", "_x40 2400x10", **labels))
    inputs.append(series("gradlens_incident_cause", "_x40 1x10", cause="lr", summary="Too fast.", **labels))
    text = "Run a, from step 1234567, in layer blocks.7. It hurts. Likely cause: Too fast."
    check(inputs, [exploding(45, text, since=10)])


def attempts(first_steps, final):
    """Each lasts two minutes, at an address of its own."""
    inputs = []
    for number, step in enumerate(first_steps):
        where, begin = {"instance": f"pod{number}"}, 3 * number
        inputs += process(begin, begin + 2 if number < len(first_steps) - 1 else 60, final, **where)
        inputs.append(
            series("gradlens_first_step", f"{'_ ' * begin}{step}x2 stale", run="a", rank="0", **where)
        )
    return inputs


@pytest.mark.parametrize("final", ["failed", "running"])
def test_three_restarts_from_one_step_are_a_crash_loop_until_they_stop(check, final):
    text = "Run a keeps failing and restarting from step 501, and gets no further."
    loop = firing(13, "GradlensCrashLoop", text, run="a", kind="crash_loop", severity="critical")
    check(attempts([1, 501, 501, 501, 501], final), [*silent(10, 40), loop, count(13, 1)])


@pytest.mark.parametrize(
    ("first_steps", "final"),
    [
        ([1, 101, 201, 201, 301, 401], "running"),
        ([1] * 6, "stopped"),
        ([1] * 6, "finished"),
        ([9] * 6, "stopped"),
    ],
)
def test_preemptions_with_progress_and_reruns_are_no_crash_loop(check, first_steps, final):
    check(attempts(first_steps, final), silent(10, 13, 16, 20))


def rare_scrapes(last, rank="0", instance="one"):
    labels = {"run": "a", "rank": rank, "instance": instance, "collector": "last_scrape"}
    return [series("gradlens_collector_up", f"_ 0x{last - 1} stale", reason="rare_scrapes", **labels)]


@pytest.mark.parametrize("stops_are_seen", [True, False])
def test_kills_of_a_run_that_counts_from_1_are_a_crash_loop_unless_they_may_be_stops(check, stops_are_seen):
    inputs = attempts([1] * 4, "running") + ([] if stops_are_seen else rare_scrapes(2, instance="pod0"))
    check(inputs, [count(13, int(stops_are_seen))])


@pytest.mark.parametrize(
    ("others_last", "others_final", "pages"),
    [(10, "running", False), (10, "stopped", False), (10, "failed", True), (30, "running", True)],
)
def test_an_end_that_may_be_a_stop_between_rare_scrapes_is_a_warning(check, others_last, others_final, pages):
    inputs = process(0, others_last, others_final) + process(0, 10, rank="1", instance="two")
    text = "Run a ended between two scrapes, which are too far apart to tell a stop from a kill."
    unseen = firing(17, "GradlensEndUnseen", text, since=-20 + 1 / 60, run="a", severity="warning")
    alert = 'ALERTS{alertname="GradlensRunDied",alertstate="firing",run="a",severity="critical"}'
    dead = {"eval_time": "17m", "expr": alert, "exp_samples": [{"labels": alert, "value": 1}]}
    check(inputs + rare_scrapes(10, "1", "two"), [dead if pages else unseen, count(17, 1)])


@pytest.mark.parametrize(
    ("last_seen", "final"), [(10, "running"), (10, "failed"), (6, "running"), (30, "running")]
)
def test_only_an_end_during_an_outage_is_a_mere_warning(check, tmp_path, last_seen, final):
    rules = yaml.safe_load(SHIPPED_RULES.read_text())
    for rule in (rule for group in rules["groups"] for rule in group["rules"]):
        rule["expr"] = f"({rule['expr']}) unless on () (vector(time()) > 600 < 1500)"
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    text = "Run a ended while Prometheus was down, so it may have finished or died."
    unseen = firing(40, "GradlensEndUnseen", text, since=-20 + 1 / 60, run="a", severity="warning")
    expected = (
        unseen if (last_seen, final) == (10, "running") else died(40, 100 * last_seen, last_seen=last_seen)
    )
    check(process(0, last_seen, final), [expected, count(40, 1)], tmp_path / "rules.yml")


def test_the_fleets_figures_keep_the_team(check):
    inputs = process(0, 10, team="t") + process(0, 10, rank="1", instance="two", team="t")
    samples = [{"labels": 'gradlens:run:ranks_running{run="a",team="t"}', "value": 2}]
    check(inputs, [{"eval_time": "5m", "expr": "gradlens:run:ranks_running", "exp_samples": samples}])
