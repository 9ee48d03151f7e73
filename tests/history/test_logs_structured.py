"""JSON and event files, written where possible by the programs that own the formats."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from gradlens_otel.cli import main
from gradlens_otel.history.logs import LINE_LIMIT, Log, LogError, entries

ROWS = [(n, 2 + n / 4, n / 8) for n in range(1, 3001)]
ENTRIES = [{"step": step, "loss": loss, "grad_norm": norm} for step, loss, norm in ROWS]
LINES = "".join(json.dumps(entry) + "\n" for entry in ENTRIES)


def figures(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(sample.step, sample.loss, sample.gradient_norm) for sample in Log(path)]


SAME = {
    "lines": LINES,
    "utf-16": LINES.encode("utf-16"),
    "remarks": "```json\n" + LINES.replace("\n", "\r\n\r\n") + "```\n",
    "cut short": LINES + '{"step": 3001, "lo',
    "nested": "".join(
        json.dumps({"iter": n, "val": {"loss": 9}, "train": {"loss": str(loss), "gradNorm": norm}}) + "\n"
        for n, loss, norm in ROWS
    ),
    "validation rows": LINES.replace("}\n", '}\n{"mode": "val", "step": 1, "loss": 9}\n'),
    "lists": json.dumps(
        {key: [entry[key] for entry in ENTRIES] for key in ENTRIES[0]} | {"val_loss": [9, 9]}, indent=1
    ),
    "pandas, fenced": f"```json\n{pd.DataFrame(ENTRIES).to_json()}\n```",
    "a list among settings": json.dumps({"config": {"sizes": [1, 2]}, "history": ENTRIES}, indent=1),
    "list": json.dumps(ENTRIES),
    "state on one line": json.dumps({"epoch": 1, "log_history": ENTRIES, "max_steps": 5}),
    "state cut short": json.dumps({"log_history": [*ENTRIES, {"step": 3001, "loss": 1}]}, indent=2)[:-20],
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_of_json_gives_the_same_samples(tmp_path, form):
    assert figures(tmp_path / "log", SAME[form]) == ROWS


def test_a_first_loss_of_nan_is_read(tmp_path):
    assert str(figures(tmp_path / "log", '{"step": 1, "loss": NaN}\n')) == "[(1, nan, None)]"


def test_a_figure_that_is_first_logged_late_is_read(tmp_path):
    content = '{"loss": 2.5}\n' * 2000 + '{"loss": 2.5, "grad_norm": 7}\n'
    assert figures(tmp_path / "log", content)[-1] == (2001, 2.5, 7)


@pytest.mark.extended
def test_neither_evaluations_nor_the_closing_mean_are_the_trainers_loss(tmp_path):
    from transformers.trainer_callback import TrainerState

    history = [*ENTRIES[:9], {"step": 9, "eval_loss": 9.0}, *ENTRIES[9:], {"step": 3001, "train_loss": 9.0}]
    TrainerState(log_history=history).save_to_json(tmp_path / "trainer_state.json")
    assert figures(tmp_path / "trainer_state.json") == [*ROWS, (3001, None, None)]
    assert list(Log(tmp_path / "trainer_state.json"))[8].custom == {"eval_loss": 9.0}


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        pytest.param(LINES + "{oops}\n" + LINES, 3001, "not JSON", id="bad line"),
        pytest.param(LINES + "[1]\n" + LINES, 3001, "expected an object", id="no object"),
        pytest.param(
            json.dumps(ENTRIES, indent=1).replace(": 2900,", ": oops,"), 14498, "not JSON", id="bad entry"
        ),
        pytest.param('[{"a": "' + "x" * 2 * LINE_LIMIT + '"}]', 1, "limit", id="long entry"),
        pytest.param('{"a": "' + "x" * LINE_LIMIT + '"}\n', 1, "limit", id="long line"),
        pytest.param('{"a":' * 150_000, 1, "nested too deeply", id="deep"),
        ('{"loss": true}\n', 1, "not a number"),
        ('{"loss": [2.5, 2.4]}\n' * 2, 1, "not a number"),
        ('{\n "loss": 2.5\n}\n', 1, "an object a line"),
        ('{"step": 1, "accuracy": 2}\n', None, "no loss"),
    ],
)
def test_bad_json_is_refused_with_the_cause_and_the_line(tmp_path, content, line, words):
    with pytest.raises(LogError, match=words) as raised:
        figures(tmp_path / "log", content)
    assert raised.value.line == line


def write_events(folder, **style):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        writer.add_text("notes", "x" * 2 * LINE_LIMIT)
        for step, loss, norm in ROWS[:50]:
            writer.add_scalar("Loss/test", 9.0, step, **style)
            writer.add_scalar("Loss/train", loss, step, **style)
            writer.add_scalar("grad_norm", norm, step, **style)
            writer.add_histogram("loss", np.arange(5), step)
    (path,) = folder.iterdir()
    return path


@pytest.mark.parametrize("style", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_event_files_are_read(tmp_path, style):
    assert figures(write_events(tmp_path, **style)) == ROWS[:50]


def test_an_event_file_may_be_cut_short_but_not_damaged(tmp_path):
    path = write_events(tmp_path)
    whole = path.read_bytes()
    assert figures(path, whole[:-7]) == ROWS[:50]
    with pytest.raises(LogError, match="damaged"):
        figures(path, whole[:-5000] + whole[-4000:])


def test_events_in_a_validation_folder_are_not_taken_for_training(tmp_path):
    first, *_ = Log(write_events(tmp_path / "validation"))
    assert (first.loss, first.custom["val/Loss/train"]) == (None, 2.25)


def test_without_the_extra_the_message_says_what_to_install(tmp_path, monkeypatch):
    path = write_events(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(LogError, match=r"gradlens-otel\[tensorboard\]"):
        figures(path)


HISTORY = {"loss": [row[1] for row in ROWS] * 10, "grad_norm": [row[2] for row in ROWS] * 10}


@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_that_is_too_large_is_called_so_also_under_a_folder(tmp_path, monkeypatch, indent):
    (tmp_path / "small.jsonl").write_text(LINES)
    text = json.dumps(HISTORY, indent=indent)
    assert len(figures(tmp_path / "history.json", text)) == 30_000
    monkeypatch.setattr(entries, "DOCUMENT_LIMIT", len(text) // 2)
    (tmp_path / "vocabulary.json").write_text(
        json.dumps({f"word{n}": n for n in range(10**5)}, indent=indent)
    )
    done = CliRunner().invoke(main, ["replay", str(tmp_path)])
    assert done.exit_code == 2
    assert f"history.json: one JSON object is larger than the limit of {len(text) // 2:,}" in done.stderr
    assert "passed over 1 of its files" in done.stderr


def test_lines_whose_first_is_long_are_not_one_object(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "DOCUMENT_LIMIT", 100_000)
    assert figures(tmp_path / "log", json.dumps({"notes": "x" * 70_000}) + "\n" + LINES) == ROWS


def test_a_fault_in_one_object_is_named_at_its_line(tmp_path):
    text = json.dumps(HISTORY, indent=1).replace(" 3.0,", " oops,", 1)
    with pytest.raises(LogError, match="not JSON") as raised:
        figures(tmp_path / "log", text)
    assert text.splitlines()[raised.value.line - 1] == "  oops,"
