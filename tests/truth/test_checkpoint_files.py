"""Only a checkpoint that still is what was saved is named."""

import math
import os
import shutil
import threading
import time

import pytest
import torch

import gradlens_otel as gl
from gradlens_otel.checkpoints import file_state as stamps
from gradlens_otel.checkpoints import file_watch as checkpoint_files
from tests.support.classifier import Classifier
from tests.support.stored import stored
from tests.support.tools import wait_for
from tests.support.training import serve
from tests.support.web import scrape


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blow_up(job, monitor):
    job.train(monitor, 3)
    job.train(monitor, 5, factor=math.nan)


def as_folder(job, monitor, path):
    os.makedirs(path, exist_ok=True)
    for name, weight in job.model.state_dict().items():
        with open(f"{path}/{name}", "wb") as file:
            file.write(weight.numpy().tobytes())
    if monitor:
        monitor.checkpoint(path)


def changed(job):
    job.model[0].bias.data += 1e-3
    return job


def test_one_file_that_is_saved_over_is_offered_until_it_is():
    job = Classifier()
    with stored(job.model, "runs", serve=True, port=0, linger=0) as monitor:
        for _ in range(2):
            job.train(monitor, 30)
            job.save(monitor, "last.pt")
        blow_up(job, monitor)
        [incident] = monitor.incidents()
        assert (incident.checkpoint_step, "copy it now" in incident.message) == (60, True)
        job.save(monitor, "last.pt")
        texts = [str(monitor.explain())]
        metrics = scrape(monitor.url)
    run = gl.open_run(monitor.directory)
    for text in (*texts, str(run.explain()), *metrics.by("message", "gradlens_incident_info")):
        assert "No healthy checkpoint is left: the last one has been overwritten." in " ".join(text.split())
        assert "step 60" not in text
    assert not metrics.find("gradlens_checkpoint_healthy_step")
    assert [(one.file, one.healthy) for one in run.checkpoints()] == [
        *[("overwritten", False)] * 2,
        ("present", False),
    ]


CHANGES = {
    "deleted file": (Classifier.save, lambda job: os.remove("2"), "deleted"),
    "file saved over": (Classifier.save, lambda job: torch.save(job.model.state_dict(), "2"), "overwritten"),
    "deleted folder": (as_folder, lambda job: shutil.rmtree("2"), "deleted"),
    "folder that lost a file": (as_folder, lambda job: os.remove("2/0.bias"), "overwritten"),
    "folder saved over": (as_folder, lambda job: as_folder(changed(job), None, "2"), "overwritten"),
    "touched folder": (as_folder, lambda job: os.utime("2/0.bias"), "present"),
    "touched file": (Classifier.save, lambda job: os.utime("2", (1, 1)), "present"),
    "folder with a new file": (as_folder, lambda job: torch.save({}, "2/scores"), "present"),
}


@pytest.mark.parametrize("when", ["before the trouble", "after the run"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_nobody_told_of_is_seen(name, when, monkeypatch, tmp_path, receiver):
    (save, change, state), job = CHANGES[name], Classifier()
    expected = (40, "2") if state == "present" else (20, "1")
    with stored(job.model, "runs", webhook=receiver.url) as monitor:
        for path in "12":
            job.train(monitor, 20)
            save(job, monitor, path)
        wait_for(
            lambda: [one.file for one in gl.open_run(monitor.directory).checkpoints()] == ["present"] * 2
        )
        if when == "before the trouble":
            change(job)
        blow_up(job, monitor)
    if when == "before the trouble":
        assert (
            receiver.posts[0].body["checkpoint_step"],
            receiver.posts[0].body["checkpoint_path"],
        ) == expected
    else:
        change(job)
    monkeypatch.chdir(tmp_path.parent)
    run = gl.open_run(monitor.directory)
    assert [(one.checkpoint_step, one.checkpoint_path) for one in run.incidents()] == [expected]
    assert f"rollback to step {expected[0]}" in run.explain()[0].outlook_summary
    assert [(one.file, one.healthy) for one in run.checkpoints()][1] == (state, state == "present")


def test_a_checkpoint_that_is_still_being_written_counts_once_it_is_there():
    job = Classifier()
    with serve(job.model) as monitor:
        job.train(monitor, 20)
        job.save(monitor, "first.pt")
        job.train(monitor, 20)
        monitor.checkpoint("later")
        blow_up(job, monitor)
        assert monitor.incidents()[0].checkpoint_step == 20
        os.mkdir("later")
        for _ in range(3):
            with open("later/shard", "ab") as file:
                file.write(b"more")
            assert monitor.incidents()[0].checkpoint_step == 40


def test_the_training_thread_touches_no_checkpoint_and_a_hung_disk_holds_up_no_page(monkeypatch):
    threads, released = set(), threading.Event()

    def hung(place):
        threads.add(threading.current_thread())
        released.wait()
        return stamps.listing_of(place)

    monkeypatch.setattr(checkpoint_files, "listing_of", hung)
    job = Classifier()
    try:
        with serve(job.model) as monitor:
            job.train(monitor, 20)
            job.save(monitor, "a.pt")
            blow_up(job, monitor)
            assert [one.kind for one in monitor.incidents()] == ["nonfinite"]
    finally:
        released.set()
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("jump", [-7200, 7200])
def test_a_step_of_the_wall_clock_leaves_the_checkpoints_age_and_order(jump, monkeypatch):
    job, real = Classifier(), time.time
    with stored(job.model, "runs", serve=True, port=0, linger=0) as monitor:
        for number in range(4):
            job.train(monitor, 5)
            job.save(monitor, f"{number}.pt")
            monkeypatch.setattr(time, "time", lambda: real() + jump)
        monitor.get_stats()
        metrics = scrape(monitor.url)
    for name in ("age", "interval"):
        assert 0 <= metrics.value(f"gradlens_checkpoint_{name}_seconds") < 600
    assert [(one.step, one.healthy) for one in gl.open_run(monitor.directory).checkpoints()] == [
        (step, True) for step in (5, 10, 15, 20)
    ]
