"""What the run store keeps, against what the loop itself saw."""

import csv
import json
import math
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch
from click.testing import CliRunner

import gradlens_otel as gl
from gradlens_otel.cli import main
from gradlens_otel.history import export
from gradlens_otel.history.store.tables import StepTable
from tests.support.stored import Job, MadeUp, stored
from tests.support.training import mlp, python

FIXTURE = Path(__file__).with_name("stored") / "format-1"
FORMULA = '=HYPERLINK("x")'


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """400 healthy steps, 10 with huge gradients that are never applied, and 100 healthy ones."""
    job = Job()
    with stored(job.model, tmp_path_factory.mktemp("runs")) as monitor:
        monitor.mark(epoch=1, note=FORMULA)
        job.train(monitor, 250, samples=64)
        monitor.checkpoint("early.pt")
        monitor.mark(epoch=2, note=None)
        job.train(monitor, 150, metrics={"=accuracy": 0.5, "ratio": math.nan})
        job.set_rate(0)
        job.train(monitor, 2, before_update=lambda loss: loss * 1e4)
        monitor.checkpoint("late.pt")
        job.train(monitor, 8, before_update=lambda loss: loss * 1e4)
        job.train(monitor, 100)
    return job, monitor, gl.open_run(monitor.directory)


def test_every_step_is_kept_exactly(trained):
    job, _, run = trained
    steps = run.steps()
    assert steps["step"].tolist() == list(range(1, 511))
    assert steps["loss"].tolist() == job.losses
    assert steps["grad_norm"] == pytest.approx(np.linalg.norm(job.norms, axis=1), rel=1e-5)
    assert (run.name, run.state, run.ranks) == ("a", "finished", [0])
    assert run.frame()["metric.=accuracy"].count() == 150


def test_layers_are_sampled_and_a_spike_is_among_the_samples(trained):
    job, _, run = trained
    steps, layers, values = run.layers()
    assert layers == ("0", "2", "4")
    assert 100 < len(steps) < 400
    assert values == pytest.approx(np.array(job.norms)[steps - 1], rel=1e-5)
    assert np.linalg.norm(job.norms, axis=1).argmax() + 1 in steps
    assert list(run.frame("weight_norm").columns) == ["0", "2", "4"]
    assert run.modules()[:2] == [
        {"name": "(root)", "type": "Sequential", "parameters": 0, "trainable": 0},
        {"name": "0", "type": "Linear", "parameters": 144, "trainable": 144},
    ]
    with pytest.raises(ValueError, match="Did you mean 'weight_norm'"):
        run.layers("weight_nrom")


def test_a_recording_holds_every_layer_on_every_step(trained):
    job, monitor, run = trained
    assert run.incidents() == monitor.incidents()
    [incident] = [one for one in run.incidents() if one.severity != "info"]
    steps, _, values = run.recording(incident)
    assert incident.step == 401
    assert steps.tolist() == list(range(201, incident.detected_step + 51))
    assert values == pytest.approx(np.array(job.norms)[steps - 1], rel=1e-5)


def test_a_checkpoint_from_before_the_detection_but_after_the_onset_is_not_healthy(trained):
    _, _, run = trained
    assert [(one.step, one.path, one.healthy) for one in run.checkpoints()] == [
        (250, "early.pt", True),
        (402, "late.pt", False),
    ]
    [incident] = [one for one in run.incidents() if one.severity != "info"]
    assert (incident.checkpoint_step, incident.checkpoint_path) == (250, "early.pt")
    assert f"step 250 (early.pt), so {incident.detected_step - 250} steps are at risk" in incident.message


def test_marks_filter_steps_and_layers(trained):
    _, _, run = trained
    assert run.steps(tags={"epoch": 1})["step"].tolist() == list(range(1, 251))
    assert set(run.steps(tags={"epoch": "2"})["tag.note"]) == {None}
    assert run.layers(tags={"epoch": 2}).steps.min() > 250
    with pytest.raises(ValueError, match="epoch, note"):
        run.steps(tags={"phase": "x"})


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_xlsx(path):
    rows = []
    for sheet in openpyxl.load_workbook(path):
        assert {cell.data_type for row in sheet.iter_rows() for cell in row} <= {"s", "n", "b"}
        header, *rest = sheet.values
        rows += [dict(zip(header, row, strict=True)) for row in rest]
    return rows


@pytest.mark.parametrize(
    ("suffix", "read", "note", "nothing"),
    [
        ("csv", read_csv, "'" + FORMULA, ""),
        ("jsonl", lambda path: [json.loads(line) for line in path.read_text().splitlines()], FORMULA, None),
        ("xlsx", read_xlsx, FORMULA, None),
    ],
)
def test_exports_keep_numbers_and_keep_text_as_text(
    trained, tmp_path, monkeypatch, suffix, read, note, nothing
):
    job, monitor, _ = trained
    monkeypatch.setattr(export, "_SHEET_ROWS", 255)
    file = tmp_path / f"run.{suffix}"
    assert command("export", monitor.directory, "-o", file).exit_code == 0
    rows = read(file)
    assert [float(row["loss"]) for row in rows] == pytest.approx(job.losses, rel=1e-15)
    assert (str(rows[0]["step"]), rows[0]["tag.note"]) == ("1", note)
    assert (rows[0]["metric.ratio"], rows[300]["metric.ratio"]) == (nothing, "nan")


def test_the_other_tables_can_be_exported(trained, tmp_path):
    _, monitor, run = trained
    for table in ("layers", "incidents", "checkpoints"):
        command(
            "export", monitor.directory, "-o", tmp_path / f"{table}.csv", "--table", table, "--tag", "epoch=1"
        )
    norms = [row for row in read_csv(tmp_path / "layers.csv") if row["figure"] == "gradient_norm"]
    assert [float(row["value"]) for row in norms] == run.layers(tags={"epoch": 1}).values.ravel().tolist()
    assert "exploding_gradients" in {row["kind"] for row in read_csv(tmp_path / "incidents.csv")}
    assert [row["healthy"] for row in read_csv(tmp_path / "checkpoints.csv")] == ["True", "False"]


@pytest.mark.parametrize(
    ("output", "cause"), [("run.txt", "must end in"), ("no/run.csv", "cannot be written")]
)
def test_a_bad_output_is_refused_and_leaves_nothing(trained, tmp_path, output, cause):
    result = command("export", trained[1].directory, "-o", tmp_path / output)
    assert (result.exit_code, cause in result.output, list(tmp_path.iterdir())) == (2, True, [])


def test_replay_finds_in_a_stored_run_what_was_found_live(trained):
    _, monitor, _ = trained
    found = [json.loads(line) for line in command("replay", monitor.directory, "--json").stdout.splitlines()]
    assert [(one["kind"], one["step"]) for one in found if one["severity"] != "info"] == [
        ("exploding_gradients", 401)
    ]


def test_reading_needs_no_torch(trained, tmp_path):
    script = f"""
        import sys, gradlens_otel as gl
        run = gl.open_run({str(trained[1].directory)!r})
        run.explain(), run.report({str(tmp_path / "a.html")!r})
        assert not {{"torch", "plotly", "fastapi"}} & set(sys.modules)
    """
    assert (done := python(script)).returncode == 0, done.stderr


def test_a_run_that_the_first_release_stored_still_opens(tmp_path):
    """The fixture is never written anew. A later format gets one of its own beside it."""
    run = gl.open_run(shutil.copytree(FIXTURE, tmp_path / "run"))
    steps = run.steps()
    assert steps["step"].tolist() == list(range(1, 331))
    assert steps["loss"][0] == pytest.approx(6.35747)
    assert np.isnan(steps["loss"][-1])
    assert [(one["continues"], one["redone_steps"]) for one in run.attempts] == [(None, 0), (1, 20)]
    assert [(one.incident.step, one.cause, one.outlook) for one in run.explain()] == [
        (321, "corrupt_weights", "rollback")
    ]
    assert run.recording(run.explain()[0].incident).values.shape == (210, 3)
    assert run.layers("output.p50").layers == ("2",)
    run.report(tmp_path / "report.html")


def edit(statement):
    def apply(file):
        with sqlite3.connect(file) as db:
            db.execute(statement)
        db.close()

    return apply


def flip_a_bit(file):
    with sqlite3.connect(file) as db:
        block, data = db.execute("SELECT id, data FROM blocks WHERE series = 'steps'").fetchone()
        db.execute(
            "UPDATE blocks SET data = ? WHERE id = ?", (data[:20] + bytes([data[20] ^ 1]) + data[21:], block)
        )
    db.close()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (edit("PRAGMA user_version = 3"), "newer than this release"),
        (edit("PRAGMA application_id = 7"), "not a run that gradlens-otel stored"),
        (edit("CREATE VIEW more AS SELECT 1"), "views or triggers"),
        (edit("DROP TABLE blocks"), "damaged"),
        (edit("UPDATE attempts SET record = json_set(record, '$.last_step', 'x')"), "damaged"),
        (edit("DELETE FROM texts"), "damaged"),
        (flip_a_bit, "checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:30_000]), "damaged"),
        (lambda file: file.write_bytes(b"step,loss\n" * 100), "damaged, or is not a stored run"),
        (lambda file: file.write_bytes(b""), "is empty"),
        (Path.unlink, "not a run's folder"),
    ],
)
def test_a_newer_or_damaged_file_gets_a_clear_message(tmp_path, harm, message):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    harm(folder / "rank-0.sqlite")
    with pytest.raises(gl.StoreError, match=message):
        gl.open_run(folder).steps()
    for arguments in (["export", "-o", tmp_path / "a.csv"], ["report", "-o", tmp_path / "a.html"]):
        result = command(*arguments, folder)
        assert (result.exit_code, message in result.output) == (2, True)


def test_the_limit_holds_and_spares_incidents_and_extremes(tmp_path):
    made, sizes = MadeUp(tmp_path, layers=50, limit=1e6), []
    recording = {"gradient_norm": StepTable(made.names, np.arange(250.0), np.ones((50, 250)))}
    for number in range(1, 101):
        incident = gl.Incident("nonfinite", "warning", made.step, made.step, "It hurts.", number=number)
        made.add(2000, spike=1234, incidents={number: (incident, {})}, recordings={number: recording})
        sizes.append(made.writer.path.stat().st_size)
    made.close()
    run = gl.open_run(tmp_path)
    steps, layers = run.steps(), run.layers()
    assert max(sizes) <= 1e6
    assert (steps["step"][steps["loss"].argmax()], steps["loss"].max()) == (1234, 50)
    assert (layers.steps[layers.values[:, -1].argmax()], layers.values.max()) == (1234, 1000)
    assert np.all(np.diff(steps["step"]) > 0)
    assert steps["step"][-1000:].tolist() == list(range(199_001, 200_001))
    assert len(run.incidents()) == 100
    assert len(run.recording(100).steps) == 250
    with pytest.raises(ValueError, match="dropped for room"):
        run.recording(1)
    assert "thinned" in command("replay", tmp_path).stderr


def test_detail_is_thinned_before_any_step(tmp_path):
    made = MadeUp(tmp_path, layers=200, limit=2e6)
    for _ in range(20):
        made.add(1000, every=10)
    made.close()
    run = gl.open_run(tmp_path)
    assert (len(run.steps()["step"]), len(run.layers().steps) < 500) == (20_000, True)


def test_many_small_batches_become_few_blocks(tmp_path):
    made = MadeUp(tmp_path)
    made.writer.db.execute("PRAGMA synchronous = OFF")
    for _ in range(300):
        made.add(1)
    assert made.writer.db.execute("SELECT count(*) FROM blocks").fetchone()[0] < 70
    made.close()
    assert gl.open_run(tmp_path).steps()["step"].tolist() == list(range(1, 301))


@pytest.mark.parametrize("name", ["../out", "a/b", "..", "x" * 400, "é\udcff", "a?b#c%20"])
def test_any_name_stays_inside_the_directory(tmp_path, name):
    with stored(mlp(), tmp_path / "runs", run=name) as monitor:
        monitor.mark(**{name: name})
        monitor.log(torch.tensor(1.0), {name: 2})
        monitor.checkpoint(name)
    run = gl.open_run(monitor.directory)
    assert monitor.directory.resolve().parent == tmp_path / "runs"
    assert (run.name, run.checkpoints()[0].path, run.steps()[f"metric.{name}"].tolist()) == (name, name, [2])
    for file in ("a.csv", "a.jsonl", "a.xlsx"):
        run.export(tmp_path / file)


def test_thousands_of_checkpoints_keep_the_cap(tmp_path):
    with stored(mlp(), tmp_path, store_megabytes=2) as monitor:
        for step in range(2000):
            monitor.log(None)
            monitor.checkpoint(f"s3://{'x' * 1000}/{step}")
            if step % 200 == 0:
                monitor.get_stats()
    assert sum(file.stat().st_size for file in monitor.directory.iterdir()) <= 2e6
    assert gl.open_run(monitor.directory).checkpoints()[-1].step == 2000
