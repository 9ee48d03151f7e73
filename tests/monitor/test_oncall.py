"""What a run tells a team on call: its labels, a crash loop, the time that it lost, and where to find it."""

import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradlens_otel as gl
from gradlens_otel_exporters.outputs import local_targets
from tests.support.tools import tool, wait_for
from tests.support.training import loss_of, mlp, serve, train, watch
from tests.support.web import free_port, scrape


def test_labels_and_the_cause_reach_every_series_and_the_webhook(receiver):
    with serve(model := mlp(), labels={"team": "speech", "gpus": 8}, webhook=receiver.url) as monitor:
        train(model, monitor, 5)
        model[2].weight.data[0] = torch.nan
        train(model, monitor, 1)
        monitor.get_stats()
        seen = scrape(monitor.url)
    ours = [one.labels for one in seen.samples if one.name.startswith("gradlens_")]
    assert {(labels["team"], labels["gpus"]) for labels in ours} == {("speech", "8")}
    assert seen.by("cause", "gradlens_incident_cause") == {"corrupt_weights": 1}
    assert seen.value("gradlens_incident_start_timestamp_seconds", step="6") == pytest.approx(
        time.time(), abs=60
    )
    post = receiver.posts[0].body
    assert (post["labels"], post["cause"]) == ({"team": "speech", "gpus": "8"}, "corrupt_weights")


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"my-team": "a"}, "letters"),
        ({"layer": "a"}, "in use"),
        ({"team": ["a"]}, "characters"),
        ("a", "a dict"),
    ],
)
def test_a_label_that_would_spoil_the_series_is_refused(labels, cause):
    with pytest.raises(gl.SettingError, match=cause):
        watch(mlp(), labels=labels)


def attempt(first, last, fails=True, watching=watch):
    model = mlp()
    with (
        contextlib.suppress(MemoryError),
        watching(model, run="a", store=True, detectors={"bad_resume": False}) as monitor,
    ):
        for step in range(first, last + 1):
            (loss := loss_of(model)).backward()
            model.zero_grad()
            monitor.log(loss, step=step)
        monitor.get_stats()
        attempt.seen = monitor.url and scrape(monitor.url)
        if fails:
            raise MemoryError
    return [one for one in monitor.incidents() if one.kind == "crash_loop"]


def test_the_fourth_start_from_one_step_is_a_crash_loop_until_the_run_gets_further():
    assert [attempt(first, 30) for first in (1, 11, 11, 11)] == [[]] * 4
    (found,) = attempt(11, 30)
    assert (found.severity, found.resolved_step, "MemoryError" in found.message) == ("critical", None, True)
    assert attempt(11, 80, fails=False)[-1].resolved_step == 41


def test_an_attempt_in_a_crash_loop_stays_for_its_first_scrape():
    for first in (1, 11, 11, 11):
        attempt(first, 30)
    monitor = serve(mlp(), run="a", store=True, linger=None, detectors={"bad_resume": False})
    monitor.log(1.0, step=11)
    url = monitor.url
    with ThreadPoolExecutor() as pool:
        late = pool.submit(lambda: time.sleep(3) or scrape(url))
        with contextlib.suppress(MemoryError), monitor:
            raise MemoryError
    assert late.result().value("gradlens_incident_active", kind="crash_loop") == 1


def test_failures_with_progress_between_them_are_no_crash_loop():
    assert [attempt(first, first + 15) for first in (1, 11, 21, 21, 31, 41)] == [[]] * 6


def test_time_is_lost_to_a_restart_a_stall_and_ruined_steps():
    attempt(1, 20)
    time.sleep(1)
    attempt(11, 20, watching=serve)
    assert 1 < attempt.seen.by("reason", "gradlens_lost_time_seconds")["restart"] < 60
    with serve(model := mlp(), stall_after=0.4) as monitor:
        train(model, monitor, 5)
        wait_for(lambda: scrape(monitor.url).value("gradlens_lost_time_seconds", reason="stall") > 1)
        train(model, monitor, 1)
        model[0].weight.data[0] = torch.nan
        began = time.monotonic()
        train(model, monitor, 20)
        took = time.monotonic() - began
        lost = wait_for(lambda: scrape(monitor.url).value("gradlens_lost_time_seconds", reason="ruined"))
    assert lost <= took + 0.1


def test_a_run_on_another_port_is_announced_while_it_lasts(tmp_path, monkeypatch):
    monkeypatch.setattr(local_targets, "FOLDER", folder := tmp_path / "targets")
    folder.mkdir()
    (killed := folder / f"gradlens-{2**22 + 1}-1.json").touch()
    os.utime(killed, (0, 0))
    with serve(mlp()) as monitor:
        (file,) = folder.iterdir()
        assert json.loads(file.read_text())[0]["targets"] == [monitor.url.removeprefix("http://")]
    assert not list(folder.iterdir())


@pytest.mark.extended
def test_one_command_ends_in_a_notification(tmp_path, receiver):
    """The shipped file finds the run. It is changed only to be quick, and to leave the host's other runs alone."""
    script = f"""if True:
        from pathlib import Path
        from gradlens_otel.cli import assets, main
        import sys
        module, config = sys.modules["gradlens_otel.cli.assets"], Path("deploy/prometheus/prometheus.yml")
        files = module.bundled()
        for old, new in (("15s", "1s"), ('"127.0.0.1:19640"', ""), ("gradlens-*", "gradlens-{os.getpid()}-*")):
            files[config] = files[config].replace(old.encode(), new.encode())
        module.bundled = lambda: files
        main()"""
    ports = [f"--{name}-port={free_port()}" for name in ("prometheus", "alertmanager")]
    folders = [
        os.path.dirname(tool(*one))
        for one in (("prometheus-3", "prometheus"), ("alertmanager", "alertmanager"))
    ]
    command = [sys.executable, "-c", script, "oncall", "--test", f"--webhook={receiver.url}", *ports]
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PATH": os.pathsep.join(folders)},
        "stdout": subprocess.PIPE,
    }
    with (
        serve(model := mlp(), run="paged") as monitor,
        subprocess.Popen(command, text=True, **options) as oncall,
    ):
        try:
            model[0].weight.data[0] = torch.nan
            train(model, monitor, 3)
            wait_for(lambda: len({post.body["commonLabels"]["run"] for post in list(receiver.posts)}) > 1, 90)
        finally:
            oncall.terminate()
        printed = oncall.stdout.read()
    assert "[critical] GradlensTest" in printed
    assert "[critical] GradlensNonFinite: Run paged on " in printed
