"""What only a parent can tell of a run's end."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.night import RUN, until
from tests.support.ranks import torchrun
from tests.support.web import answers, free_port, scrape

pytestmark = pytest.mark.extended
slow = pytest.mark.slow
AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}


def test_a_kill_reaches_the_store_the_webhook_and_the_last_scrape(night, receiver):
    url = f"http://127.0.0.1:{(port := free_port())}"
    outputs = {"GRADLENS_SERVE": "1", "GRADLENS_PORT": str(port), "GRADLENS_WEBHOOK": receiver.url}
    job = night.start("wait@25", **outputs)
    pid = int(until(lambda: night.read("waiting")))
    alive = scrape(url, AS_PROMETHEUS)
    beat = "gradlens_heartbeat_timestamp_seconds"
    until(lambda: scrape(url).value(beat) > alive.value(beat) + 1)  # so the parent has heard of the scraper
    os.kill(pid, signal.SIGKILL)
    until(lambda: receiver.posts and answers(f"{url}/healthz"))
    last = scrape(url, AS_PROMETHEUS)
    assert job.wait(30) == -signal.SIGKILL
    assert last.value("gradlens_run_state", state="failed") == 1
    assert last.value("gradlens_run_failure_info", exception="SIGKILL") == 1
    for same in ("gradlens_run_start_timestamp_seconds", "gradlens_run_info", "gradlens_step"):
        assert last.find(same) == alive.find(same) != []

    verdict, (post,) = night.stored().verdict, receiver.posts
    assert (verdict.level, verdict.failure.type) == ("critical", "SIGKILL")
    assert verdict.headline == "The run was killed by SIGKILL after step 25"
    assert verdict.checkpoint == post.body["verdict"]["checkpoint"] == str(night.folder / "a save 20.pt")
    assert (post.body["kind"], post.body["step"]) == ("run_ended", 25)
    asked = subprocess.run(
        [*RUN[:-1], "checkpoint", "runs/night"], cwd=night.folder, capture_output=True, text=True
    )
    assert (asked.returncode, asked.stdout) == (0, f"{verdict.checkpoint}\n")


@pytest.mark.parametrize(
    ("fault", "variables", "status", "state", "failure"),
    [
        ("exit@15", {}, 3, "failed", "SystemExit: 3"),
        pytest.param("exit@15", {"STATUS": "0"}, 0, "finished", "None", marks=slow),
        pytest.param("segfault@15", {}, -signal.SIGSEGV, "failed", "SIGSEGV", marks=slow),
        pytest.param("kill@0", {}, -signal.SIGKILL, "failed", "SIGKILL", marks=slow),
        pytest.param("error@0", {}, 1, "failed", "RuntimeError: the disk is on fire", marks=slow),
        pytest.param("error@15", {}, 1, "failed", "RuntimeError: the disk is on fire", marks=slow),
    ],
)
def test_the_exit_status_decides(fault, variables, status, state, failure, night, receiver):
    assert night.run(fault, GRADLENS_WEBHOOK=receiver.url, **variables) == status
    verdict = night.stored().verdict
    assert (night.stored().state, str(verdict.failure)) == (state, failure)
    assert verdict.level == ("critical" if status else "healthy")
    assert [post.body["kind"] for post in receiver.posts] == ["run_ended"] * bool(status)


@slow
def test_a_kill_behind_a_shell(night):
    assert night.run("kill@15", launcher=("sh", "-c", f'{sys.executable} "$0"; exit $?')) == 137
    assert night.stored().verdict.failure.type == "SIGKILL"


@pytest.mark.parametrize(
    ("fault", "first"), [("kill", "SIGKILL"), pytest.param("error", "RuntimeError", marks=slow)]
)
def test_under_torchrun_the_rank_that_failed_first_is_shown(fault, first, night, receiver):
    status = night.run(f"{fault}@25", launcher=torchrun(2), RANK_AT_FAULT="1", GRADLENS_WEBHOOK=receiver.url)
    verdict, (post,) = night.stored().verdict, receiver.posts
    assert (status, verdict.failure.type, post.body["verdict"]["failure"]["type"]) == (1, first, first)
    assert "rank 1" in verdict.detail
    assert "gloo" not in post.body["text"].lower()


@slow
def test_a_hang_before_the_first_backward_is_a_stall_until_training_begins(night, receiver):
    url = f"http://127.0.0.1:{(port := free_port())}"
    outputs = {"GRADLENS_SERVE": "1", "GRADLENS_PORT": str(port), "GRADLENS_WEBHOOK": receiver.url}
    job = night.start("wait@0", GRADLENS_STALL_AFTER="0.5", **outputs)
    until(lambda: receiver.posts)
    assert scrape(url).value("gradlens_incident_active", kind="stall", severity="critical") == 1
    until(lambda: night.stored().incidents())
    assert night.stored().verdict.level == "critical"
    assert "train.py" in night.stored().incidents()[0].message
    (night.folder / "go-on").touch()
    assert job.wait(60) == 0
    assert [(post.body["kind"], post.body["status"]) for post in receiver.posts[:2]] == [
        ("stall", "firing"),
        ("stall", "resolved"),
    ]
    assert f"is at {url}" in night.read("stderr")
    assert night.stored().state == "finished"


@slow
def test_kills_of_pods_with_no_store_are_a_crash_loop_in_prometheus(night, stack):
    pod = {"GRADLENS_SERVE": "1", "GRADLENS_PORT": str(stack.take_port()), "GRADLENS_STORE": "0"}
    for _ in range(4):
        began, job = time.monotonic(), night.start("kill@25!", KUBERNETES_SERVICE_HOST="127.0.0.1", **pod)
        assert job.wait(90) == -signal.SIGKILL  # it lived for less than a scrape interval
        time.sleep(max(0, began + 16 - time.monotonic()))  # the rule looks at every 15th second
    until(lambda: "GradlensCrashLoop" in [one["labels"]["alertname"] for one in stack.pages("night")], 40)
