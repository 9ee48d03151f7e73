"""What a run tells a team on call: its labels, a crash loop, the time that it lost, and where to find it."""

import contextlib
import json
import os
import sys
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import gradlens_otel as gl
from gradlens_otel import catalog
from gradlens_otel.detectors.detection import Detection
from gradlens_otel.history.store.batch import Attempt
from gradlens_otel.records import Failure, Verdict
from gradlens_otel_exporters.outputs import local_targets
from tests.exporters.staged import STALL, StagedRun
from tests.grafana.committed import expression_of
from tests.support.tools import wait_for
from tests.support.training import loss_of, mlp, serve, train, watch
from tests.support.web import as_another_user, fetch, scrape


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


def test_a_run_is_announced_while_it_lasts(tmp_path, monkeypatch):
    monkeypatch.setattr(local_targets, "FOLDER", folder := tmp_path / "targets")
    folder.mkdir(0o755)
    (killed := folder / f"gradlens-{2**22 + 1}-1.json").touch()
    os.utime(killed, (0, 0))
    with serve(mlp()) as monitor:
        (file,) = folder.iterdir()
        assert json.loads(file.read_text())[0]["targets"] == [monitor.url.removeprefix("http://")]
    assert not list(folder.iterdir())


@pytest.mark.parametrize("flaw", ["open to all", "a link", "another user's"])
def test_a_folder_of_targets_that_others_could_write_to_is_refused(tmp_path, monkeypatch, caplog, flaw):
    (folder := tmp_path / "targets").mkdir()
    folder.chmod(0o1777 if flaw == "open to all" else 0o755)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.setattr(local_targets, "FOLDER", tmp_path / "link" if flaw == "a link" else folder)
    if flaw == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with serve(mlp()):
        assert not list(folder.iterdir())
    assert "not a folder that only you can write to" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whose a connection is")
@pytest.mark.parametrize("token", [None, "a-token"])
def test_the_hosts_other_users_need_the_token_for_paths_exceptions_and_the_page(request, token):
    request.addfinalizer((run := StagedRun(token=token)).close)
    headers = {"Authorization": f"Bearer {token}"}
    run.open(STALL)
    failed = Verdict("critical", "It failed", failure=Failure("KeyError", "patient 17"))
    run.snapshot = replace(run.snapshot, verdict=failed)
    run.show({catalog.RUN_FAILURE: {("KeyError", "patient 17"): 1}})

    def read():
        text = "".join(
            fetch(run.url + path, headers)[1] for path in ("/metrics", "/api/v1/status", "/api/v1/incidents")
        )
        return [one in text for one in ("KeyError", "train.py", "patient")], fetch(run.url, headers)[0]

    assert read() == (everything := ([True] * 3, 200))
    with as_another_user():
        assert read() == (everything if token else ([True, False, False], 403))


def test_the_run_dashboard_finds_a_run_of_any_name(stack):
    name = """a `b` "c" 'd' \\E"""
    with serve(model := mlp(), run=name, port=stack.take_port()) as monitor:
        train(model, monitor, 3)
        [info] = wait_for(lambda: stack.query(str(catalog.RUN_INFO)))
        assert unicodedata.normalize("NFKC", label := info["metric"]["run"]) == name
        assert stack.query(expression_of("gradlens-run", "Status", label))


@pytest.mark.parametrize(("state", "pages"), [("lost", True), ("stopped", False)])
def test_kills_of_a_run_that_counts_from_one_are_a_crash_loop_and_stops_are_not(state, pages):
    attempts = [
        Attempt("a", 0, 1, "host", "1", "", at, at + 9, state, first_step=1) for at in (0, 10, 20, 30)
    ]
    assert [one.kind for one in Detection().restarted(attempts, False)] == ["crash_loop"] * pages
