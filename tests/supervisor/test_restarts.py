"""`run --restarts` and `--resume-with`, on a script that knows nothing of them."""

import signal
import subprocess

import pytest

import gradlens_otel as gl
from gradlens_otel.supervisor.tree import is_alive
from tests.support.night import RESUME, RUN, until
from tests.support.ranks import torchrun
from tests.support.web import free_port, scrape

pytestmark = pytest.mark.extended
slow = pytest.mark.slow
THRICE = ("--restarts", "3", *RESUME)


def kinds_of(receiver):
    return [(post.body["kind"], post.body["severity"]) for post in receiver.posts]


def test_a_torn_save_a_hang_and_a_nan_in_one_night(night, receiver):
    with subprocess.Popen(["sleep", "300"]) as bystander:
        settings = {"GRADLENS_WEBHOOK": receiver.url, "GRADLENS_STALL_AFTER": "2"}
        status = night.run("torn@20 spawn@24 wait@24 nan@47", *THRICE, **settings)
        assert bystander.poll() is None
        bystander.kill()
    assert (status, night.starts()) == (0, [None, 10, 20, 40]), night.read("stderr")
    assert night.ends_as_if_undisturbed()
    assert not is_alive(int(night.read("spawned")))

    run = night.stored()
    assert run.steps()["step"].tolist()[-20:] == list(range(41, 61))
    restarts = [(one["restart_cause"], one["restart_step"], one["lost_steps"]) for one in run.attempts]
    assert restarts[:2] == [("crash", 10, 10), ("stall", 20, 4)]
    assert restarts[2][:2] == ("blowup", 40)
    assert run.attempts[-1]["redone_steps"] == sum(lost for *_, lost in restarts[:3])
    assert kinds_of(receiver) == [("restart", "info")] * 3
    assert [
        (one.body["cause"], one.body["checkpoint_step"], one.body["lost_steps"]) for one in receiver.posts
    ] == restarts[:3]
    assert "in wait_for_ever" in str(run.explain())
    run.report(night.folder / "report.html")
    assert str(night.folder) not in night.read("report.html")


def test_it_gives_up_when_the_same_failure_returns_at_the_same_step(night, receiver):
    assert night.run("kill@25!", *THRICE, GRADLENS_WEBHOOK=receiver.url) == -signal.SIGKILL
    assert night.starts() == [None, 20]
    assert kinds_of(receiver) == [("restart", "info"), ("run_ended", "critical")]
    assert "second crash at step 25" in receiver.posts[-1].body["text"]
    assert "second crash at step 25" in night.stored().verdict.detail


@slow
def test_failures_at_other_steps_use_up_the_restarts_and_wake_nobody_until_then(night, receiver):
    faults = "kill@21 kill@22 error@22 kill@23"
    assert night.run(f"{faults} exit@24", "--restarts", "4", *RESUME, GRADLENS_WEBHOOK=receiver.url) == 3
    assert night.starts() == [None, 20, 20, 20, 20]
    assert kinds_of(receiver) == [("restart", "info")] * 4 + [("run_ended", "critical")]


@slow
@pytest.mark.parametrize("options", [(), RESUME], ids=["no_words", "ignored_words"])
def test_a_script_that_begins_from_scratch_is_ended_before_it_saves(options, night):
    job = night.start("kill@25", "--restarts", "3", *options, RESUMES="never")
    until(lambda: len(night.starts()) == 2)
    before = (night.folder / "a save 10.pt").stat().st_mtime_ns
    assert (job.wait(90), len(night.starts())) == (1, 2)
    assert (night.folder / "a save 10.pt").stat().st_mtime_ns == before
    assert "did not resume" in night.stored().verdict.detail
    assert night.stored().verdict.checkpoint.endswith("a save 20.pt")
    assert night.stored().verdict.headline.startswith("The run was ended by the monitor")


@slow
@pytest.mark.parametrize("fault", ["nan@29", "nan@30"])
def test_a_blown_up_job_is_ended_before_it_replaces_its_only_checkpoint(fault, night):
    night.change('path = f"a save {step}.pt"', 'path = "a save 0.pt"')
    assert (night.run(fault, *THRICE), len(night.starts())) == (0, 2)
    assert night.stored().attempts[0]["restart_step"] == 20
    assert night.ends_as_if_undisturbed()


@slow
def test_work_after_the_loop_is_not_killed_as_a_stall(night, receiver):
    night.change(
        "        optimizer.zero_grad()\n", "        optimizer.zero_grad()\n        time.sleep(0.03)\n"
    )
    night.change("\nif rank == 0:\n", "\nwait_for_ever()\nif rank == 0:\n")
    job = night.start("", *THRICE, GRADLENS_STALL_AFTER="1", GRADLENS_WEBHOOK=receiver.url)
    until(lambda: receiver.posts)
    (night.folder / "go-on").touch()
    assert (job.wait(60), night.starts(), kinds_of(receiver)[0]) == (0, [None], ("stall", "critical"))


@slow
def test_a_script_that_watches_itself_is_found_again_after_a_crash_before_its_monitor(night, receiver):
    watch = (
        f"monitor = gradlens_otel.watch(model, run='own', directory='elsewhere', webhook={receiver.url!r})"
    )
    night.change(
        "for step in range(done, 61):", f"import gradlens_otel\n{watch}\nfor step in range(done, 61):"
    )
    night.change(
        "        optimizer.zero_grad()\n", "        optimizer.zero_grad()\n        monitor.log(loss)\n"
    )
    night.change("if resume:\n", "if resume:\n    assert not strikes('load', 0)\n")
    assert (night.run("kill@25 load@0", *THRICE), night.starts()) == (0, [None, 20, 20])
    assert kinds_of(receiver) == [("restart", "info")] * 2
    assert gl.open_run(night.folder / "elsewhere/own").steps()["step"][-1] == 60


@slow
def test_a_script_may_read_the_variable(night):
    assert night.run("error@25", "--restarts", "1", RESUMES="variable", GRADLENS_RUN="") == 0
    assert night.ends_as_if_undisturbed()
    assert len(list((night.folder / "runs").iterdir())) == 1  # both attempts have one name


@slow
def test_no_start_from_scratch_once_the_checkpoints_are_gone(night):
    assert (night.run("delete@25 error@25", *THRICE), night.starts()) == (1, [None])
    assert (night.run("", *RESUME), night.starts()) == (2, [None])
    assert "none of its checkpoints" in night.read("stderr")
    assert subprocess.run([*RUN[:-1], "checkpoint", "runs/night"], cwd=night.folder).returncode == 1


@slow
def test_a_failure_before_the_first_checkpoint_starts_afresh_whatever_an_older_run_saved(night, receiver):
    assert night.run("") == 0
    assert night.run("kill@0 error@8", *THRICE, GRADLENS_WEBHOOK=receiver.url) == 0
    assert night.starts() == [None] * 4
    assert kinds_of(receiver) == [("restart", "info")] * 2
    assert night.stored().verdict.level == "healthy"


@slow
@pytest.mark.parametrize("name", [{}, {"GRADLENS_RUN": "", "SLURM_JOB_ID": "7"}], ids=["named", "slurm"])
def test_the_first_start_resumes_an_unfinished_run_and_no_finished_one(name, night):
    assert [night.run("kill@35", *RESUME, **name) for _ in range(3)] == [-signal.SIGKILL, 0, 0]
    assert night.starts() == [None, 30, None]


@slow
@pytest.mark.parametrize("to_parent", [True, False])
def test_a_stopped_job_is_not_restarted(to_parent, night):
    job = night.start("wait@25", *THRICE)
    pid = until(lambda: night.read("waiting"))
    subprocess.run(["kill", str(job.pid) if to_parent else pid], check=True)
    assert (job.wait(60), night.starts(), night.stored().state) == (-signal.SIGTERM, [None], "stopped")


@slow
def test_only_the_chosen_troubles_restart(night, receiver):
    assert night.run("nan@25", *THRICE, "--restart-on", "crash", GRADLENS_WEBHOOK=receiver.url) == 0
    assert night.starts() == [None]
    assert ("nonfinite", "critical") in kinds_of(receiver)


@slow
@pytest.mark.parametrize(("fault", "starts"), [("freeze@25", [None, 20]), ("wait@0", [None, None])])
def test_a_frozen_process_and_a_hang_at_the_start_are_restarted(fault, starts, night):
    assert (night.run(fault, *THRICE, GRADLENS_STALL_AFTER="1"), night.starts()) == (0, starts)
    assert "train.py" in night.stored().explain().restarts[0].stacks[0]


@slow
def test_two_ranks_resume_together_and_each_leaves_its_stack(night, receiver):
    settings = {"GRADLENS_WEBHOOK": receiver.url, "GRADLENS_STALL_AFTER": "3", "RANK_AT_FAULT": "1"}
    assert night.run("kill@15 wait@35", *THRICE, launcher=torchrun(2), **settings) == 0, night.read("stderr")
    assert night.starts(0) == night.starts(1) == [None, 10, 30]
    assert night.ends_as_if_undisturbed(torchrun(2))
    killed, hung = night.stored().explain().restarts
    assert (killed.failure.type, sorted(hung.stacks)) == ("SIGKILL", [0, 1])
    assert "wait_for_ever" in hung.stacks[1]
    assert kinds_of(receiver) == [("restart", "info")] * 2


@slow
def test_prometheus_hears_nothing_critical_of_a_blow_up_that_will_be_mended(night):
    url = f"http://127.0.0.1:{(port := free_port())}"
    night.change("(loss * torch.nan if", "(loss * 1e9 if step > 50 or")
    night.change("step % 10 == 0", "step == 10")
    night.start("wait@60", *THRICE, GRADLENS_SERVE="1", GRADLENS_PORT=str(port))
    until(lambda: night.read("waiting"))
    metrics = until(
        lambda: (found := scrape(url)).value("gradlens_run_verdict", verdict="critical") and found
    )
    active = metrics.by("severity", "gradlens_incident_active", kind="exploding_gradients")
    assert active == {"critical": 0, "info": 1}


@slow
def test_the_demo_is_killed_and_finishes(tmp_path):
    done = subprocess.run(
        [*RUN[:-1], "demo", "--fault", "killed", "--steps", "50"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "it starts again from step 20" in done.stdout
