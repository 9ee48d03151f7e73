"""Real ranks under real Prometheus and Alertmanager, with the rules' waits cut to seconds."""

import contextlib
import signal

import pytest

from gradlens_otel.rules.alerts import render
from gradlens_otel.rules.options import RuleOptions
from tests.support.ranks import end, run_program, start_ranks, torchrun
from tests.support.stack import Stack
from tests.support.tools import wait_for

QUICK = RuleOptions(died_after="4s", missing_after="2s", straggler_after="3s", straggler_window="5s")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    (folder / "rules.yml").write_text(render(QUICK))
    with contextlib.closing(Stack(folder, "prometheus-3", folder / "rules.yml")) as started:
        yield started


def firing(stack, run):
    alerts = (one for one in stack.api("alerts")["alerts"] if one["state"] == "firing")
    return [
        (a["labels"]["alertname"], a["annotations"]["description"])
        for a in alerts
        if a["labels"]["run"] == run
    ]


def test_a_slowed_a_hung_a_frozen_and_a_killed_rank_are_each_named(stack, tmp_path):
    def alert(name, text):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: text in dict(firing(stack, "job")).get(name, ""))
        [description] = [description for other, description in firing(stack, "job") if other == name]
        assert text in description

    def each(rank):
        return {"GRADLENS_PORT": str(stack.take_port()), "NODE_NAME": f"node{rank}"}

    processes = start_ranks(3, ["-m", "tests.e2e.rank"], tmp_path, each)
    try:
        wait_for(lambda: len(stack.query('gradlens_step{run="job"} > 50')) == 3, 120)
        assert firing(stack, "job") == []

        (tmp_path / "slow-1").touch()
        alert("GradlensStraggler", "Rank 1, on host node1, keeps the others")
        assert wait_for(lambda: stack.pages("job"))[0]["labels"]["rank"] == "1"
        (tmp_path / "slow-1").unlink()

        (tmp_path / "hang-2").touch()
        alert("GradlensRunStalled", "Rank 2 stopped first, on host node2, in phase data.")
        alert("GradlensRunStalled", "in phase data, at rank.py:")
        (tmp_path / "hang-2").unlink()

        processes[1].send_signal(signal.SIGSTOP)
        alert("GradlensRanksMissing", "1 of its ranks missing. Rank 1, on host node1, is gone.")
        processes[1].kill()
        assert [process.wait(60) for process in processes] == [1, -signal.SIGKILL, 1]
        alert("GradlensRunDied", "Rank 1, on host node1, alone vanished.")
    finally:
        end(processes)


ELASTIC = """
import os, time, torch
import gradlens_otel as gl

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
port = int(os.environ["PORTS"].split()[rank]) - rank
with gl.watch(torch.nn.Linear(2, 2), port=port, handle_sigterm=True) as monitor:
    for _ in range(40 if attempt else 30 if rank else 1000):
        monitor.log(1.0)
        time.sleep(0.1)
    if not attempt:
        raise RuntimeError("a bad node")
"""


@pytest.mark.slow
def test_an_elastic_restart_is_a_new_attempt_of_the_same_run(stack, tmp_path):
    (tmp_path / "elastic.py").write_text(ELASTIC)
    command = [*torchrun(2, "--max-restarts=1"), "elastic.py"]
    result, ranks = run_program(command, tmp_path, PORTS=f"{stack.take_port()} {stack.take_port()}")
    assert result.returncode == 0, result.stderr
    [run] = {metrics.find("gradlens_run_info")[0].labels["run"] for metrics in ranks}

    def seen(expression, *labels):
        return {tuple(one["metric"][label] for label in labels) for one in stack.query(expression)}

    attempts = seen(f'last_over_time(gradlens_run_info{{run="{run}"}}[5m])', "rank", "attempt")
    assert attempts == {(rank, attempt) for rank in "01" for attempt in "01"}
    ends = seen(
        f'max_over_time(gradlens_run_state{{run="{run}",state!="running"}}[5m]) == 1', "rank", "state"
    )
    assert ends == {("0", "stopped"), ("1", "failed"), ("0", "finished"), ("1", "finished")}
    wait_for(lambda: not stack.query(f'ALERTS{{run="{run}"}}'), 10, "the alerts to clear")
