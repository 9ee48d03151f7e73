"""The trainings of one Slurm job each get a name, and a restart gets its own back."""

import sys

import pytest

from gradlens_otel.distributed.identity import identify
from gradlens_otel.history.store import claim


@pytest.fixture
def start(tmp_path, monkeypatch):
    before = set(claim._claims)

    def end_all():
        for one in claim._claims - before:
            one.release()

    def start(command, alone=True, **environ):
        if alone:
            end_all()
        monkeypatch.setattr(sys, "argv", command.split())
        return identify(None, {"SLURM_JOB_ID": "7"} | environ, str(tmp_path)).run

    yield start
    end_all()


def test_other_scripts_and_other_arguments_are_other_runs(start):
    commands = ("a.py --lr 1", "b.py --lr 1", "a.py --lr 2")
    names = list(map(start, commands))
    assert (names[0], len(set(names))) == ("slurm-7", 3)
    assert names[1].startswith("slurm-7-b-")
    assert list(map(start, reversed(commands))) == names[::-1]


@pytest.mark.parametrize(
    "more", ["--resume", "--resume_from_checkpoint out/9", "ckpt_path=last", "--local-rank=3"]
)
def test_a_restart_that_resumes_is_the_same_run(start, more):
    assert start("a.py --lr 1") == start(f"a.py {more} --lr 1") == "slurm-7"


def test_twins_that_run_at_once_differ_and_the_ranks_of_one_do_not(start):
    assert len({start("a.py", alone=False) for _ in range(3)}) == 3
    assert start("a.py") == start("a.py", alone=False, SLURM_PROCID="1")


def test_a_job_that_is_queued_again_keeps_its_names(start):
    second = [start("a.py --out monday"), start("a.py --seed 2")][1]
    assert start("a.py --out tuesday", SLURM_RESTART_COUNT="1") == "slurm-7"
    assert start("a.py --seed 2", SLURM_RESTART_COUNT="1") == second


def test_scripts_that_start_in_one_second_differ():
    assert len({identify(None, {}).run for _ in range(3)}) > 1
