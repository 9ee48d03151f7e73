import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gradlens_otel.cli import main
from tests.detectors.runs import during, healthy, scale


def write(path, run, header="step,loss,grad_norm"):
    path.write_text(header + "\n" + "".join(f"{s.step},{s.loss},{s.gradient_norm}\n" for s in run))
    return str(path)


def diverged():
    run = healthy()
    scale(during(run, 400, 449), "loss", 3)
    return run


def replay(*arguments, **options):
    return CliRunner().invoke(main, ["replay", *arguments], catch_exceptions=False, **options)


def found(result):
    return [(one["kind"], one["step"]) for one in map(json.loads, result.stdout.splitlines())]


@pytest.fixture
def bad(tmp_path):
    return write(tmp_path / "bad.csv", diverged())


def test_json_has_an_incident_a_line_with_its_file(tmp_path, bad):
    result = replay(write(tmp_path / "good.csv", healthy()), bad, "--json")
    (incident,) = map(json.loads, result.stdout.splitlines())
    expected = {"file": bad, "kind": "loss_divergence", "severity": "critical", "layer": None}
    assert incident | expected | {"step": 400, "detected_step": 404, "resolved_step": 479} == incident
    assert (result.exit_code, result.stderr) == (0, "")


def test_the_summary_says_what_was_read_and_found(bad):
    output = replay(bad).stdout
    assert "800 rows; 1 critical" in output
    assert 'loss from "loss"' in output
    assert "loss_divergence, step 400 to 479" in output


def test_a_bad_file_exits_with_2_and_the_others_are_still_judged(tmp_path, bad):
    (broken := tmp_path / "broken.csv").write_text("step,loss\n1,2\n2,n/a?\n3,2\n")
    (empty := tmp_path / "empty").mkdir()
    result = replay(str(broken), str(tmp_path / "absent"), str(empty), bad, "--json")
    assert (result.exit_code, found(result)) == (2, [("loss_divergence", 400)])
    first, second, third = result.stderr.splitlines()
    assert first.startswith(f'{broken}, line 3: "loss" is "n/a?", which is not a number.')
    assert "No such file" in second
    assert "found no training log" in third


def test_a_folder_gives_each_log_and_stored_run_and_passes_over_other_files(tmp_path):
    (deep := tmp_path / "sweep/7/version_0").mkdir(parents=True)
    (tmp_path / ".venv").mkdir()
    for folder in (deep, tmp_path / ".venv"):
        write(folder / "metrics.csv", diverged())
    shutil.copytree(
        next(Path(__file__).parents[1].glob("history/stored/**/*.sqlite")).parent, tmp_path / "stored"
    )
    others = {
        "config.json": '{"loss": "mse", "lr": 0.1}',
        "results.json": '{\n "train_loss": 0.5\n}',
        "sweep.csv": "loss,lr\nmse,0.1\nhuber,0.2\n",
        "prices.csv": "item,cost\n1,2\n2,3,4\n",
        "notes.txt": "The loss fell to 0.5 in 3 hours.\n",
        "empty.log": "",
    }
    for name, content in others.items():
        (tmp_path / name).write_text(content)
    os.mkfifo(tmp_path / "pipe.log")
    result = replay(str(tmp_path))
    titles = [line.partition(":")[0] for line in result.stdout.splitlines() if not line.startswith(" ")]
    assert (result.exit_code, titles) == (0, [str(tmp_path / "stored"), str(deep / "metrics.csv")])
    assert "passed over 6 of its files" in result.stderr

    (tmp_path / "a.jsonl").write_text('{"loss": 2}\n{oops}\n{"loss": 2}\n')
    result = replay(str(tmp_path))
    assert (result.exit_code, "a.jsonl, line 2" in result.stderr, "1 critical" in result.stdout) == (
        2,
        True,
        True,
    )


def test_fail_on_sets_the_exit_status_by_the_gravest_incident(tmp_path, bad):
    run = healthy()
    run[300].loss = math.nan
    paths = [write(tmp_path / "good.csv", healthy()), write(tmp_path / "mild.csv", run), bad]
    codes = [
        [replay(path, "--fail-on", least).exit_code for path in paths] for least in ("warning", "critical")
    ]
    assert codes == [[0, 1, 1], [0, 0, 1]]
    assert replay(bad, "absent", "--fail-on", "critical").exit_code == 2


def test_the_kind_of_training_and_the_objective_are_shown_and_can_be_said(tmp_path):
    rows = [f"{s.step},{s.loss},{min(s.step, 300) if s.step < 600 else 5}\n" for s in diverged()]
    (path := tmp_path / "run.csv").write_text("step,loss,laps\n" + "".join(rows))
    assert [kind for kind, _ in found(replay(str(path), "--json"))] == ["loss_divergence"]
    flags = [str(path), "--training", "reinforcement", "--objective", "laps", "--direction", "maximize"]
    result = replay(*flags, "--json", "--fail-on", "critical")
    assert (result.exit_code, found(result)[-1][0]) == (0, "objective_decline")
    assert 'Judged as reinforcement training, by "laps".' in replay(*flags).stdout
    assert 'has no "val_loss"' in replay(str(path), "--objective", "val_loss").stderr
    assert "direction" in replay(str(path), "--objective", "laps").stderr


def test_each_run_of_a_chart_is_judged_and_named(tmp_path):
    rows = [
        f"{a.step},{a.loss},{a.loss},{b.loss},{b.loss}\n" for a, b in zip(healthy(), diverged(), strict=True)
    ]
    (path := tmp_path / "chart.csv").write_text(
        "Step,a - loss,a - loss__MIN,b - loss,b - loss__MIN\n" + "".join(rows)
    )
    (incident,) = map(json.loads, replay(str(path), "--json").stdout.splitlines())
    assert (incident["run"], incident["step"]) == ("b", 400)
    assert "run 'a': 800 rows; no incidents" in replay(str(path)).stdout


def test_an_epoch_that_starts_again_is_a_new_run_whatever_its_loss(tmp_path):
    rows = [f"{epoch},{start * 0.95**epoch + 0.1}\n" for start in (30, 9) for epoch in range(150)]
    (path := tmp_path / "training.log").write_text("epoch,loss\n" + "".join(rows))
    result = replay(str(path), "--json")
    assert (found(result), "2 runs" in result.stderr) == ([], True)


def test_a_report_as_pdf_gets_a_hint(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/rank-0.sqlite").touch()
    result = CliRunner().invoke(main, ["report", str(tmp_path / "a"), "-o", str(tmp_path / "a.pdf")])
    assert (result.exit_code, "a report is HTML" in result.stderr) == (2, True)


def test_flags_name_columns(tmp_path):
    path = write(tmp_path / "run.csv", diverged(), "t,objective,g")
    assert found(replay(path, "--step", "t", "--loss", "objective", "--json")) == [("loss_divergence", 400)]
    result = replay(path, "--loss", "objektive")
    assert result.exit_code == 2
    assert "Did you mean 'objective'" in result.stderr


def test_the_detectors_setting_applies(bad):
    assert found(replay(bad, "--json", env={"GRADLENS_DETECTORS": "{loss_divergence: false}"})) == []
    assert replay(bad, env={"GRADLENS_DETECTORS": "{divergence: false}"}).exit_code == 2


def test_a_second_run_in_the_same_file_is_no_divergence(tmp_path):
    result = replay(write(tmp_path / "run.csv", healthy() + diverged()), "--json")
    assert found(result) == [("loss_divergence", 400)]
    assert "2 runs" in result.stderr


def test_steps_that_start_again_each_epoch_keep_the_baseline(tmp_path):
    run = diverged()
    for sample in during(run, 391):
        sample.step -= 390
    assert found(replay(write(tmp_path / "run.csv", run), "--json")) == [("loss_divergence", 10)]


def test_a_pipe_is_read_without_importing_torch(bad):
    with open(bad) as file:
        command = [sys.executable, "-X", "importtime", "-m", "gradlens_otel", "replay", "/dev/stdin"]
        done = subprocess.run(command, input=file.read(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "loss_divergence" in done.stdout
    assert "numpy" in imported
    assert not imported & {"torch", "opentelemetry", "fastapi", "tensorboard"}


def test_a_log_that_is_too_short_to_judge_says_so(tmp_path):
    assert "too few rows" in replay(write(tmp_path / "short.csv", healthy()[:15])).stderr
    assert "too few rows" not in replay(write(tmp_path / "long.csv", healthy())).stderr


@pytest.mark.parametrize(
    ("rise", "severity"),
    [
        (lambda since: 0.35 * (1 + math.cos(math.pi * min(1, since / 250))), "warning"),
        (lambda since: 0.9**since, "critical"),
    ],
    ids=["a cosine's restart", "a spike"],
)
def test_with_no_learning_rate_a_loss_that_comes_back_slowly_only_warns(tmp_path, rise, severity):
    run = healthy(1000)
    scale(during(run, 500), "loss", [1 + rise(since) for since in range(501)])
    found = map(json.loads, replay(write(tmp_path / "log.csv", run), "--json").stdout.splitlines())
    assert [one["severity"] for one in found if one["kind"] == "loss_divergence"] == [severity]
