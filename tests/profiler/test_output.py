"""Trees, tables, files, timing and the command."""

import csv
import json
import sys
import time

import openpyxl
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import gradlens_otel as gl
from gradlens_otel.cli import main
from gradlens_otel.profiler import ProfileError
from tests.support.training import mlp


@pytest.fixture(scope="module")
def result():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(12)))
    return gl.profile(nn.Sequential(nn.Linear(8, 64), blocks), torch.randn(32, 8))


def test_the_tree_folds_repeated_blocks(result):
    assert [" ".join(line.split()) for line in str(result.tree("name,macs")).splitlines()[2:]] == [
        "(root) 1.59 M",
        "├─ 0 16.4 K",
        "└─ 1 1.57 M",
        "└─ 0-11 (12x, each) 131 K",
        "├─ 0 131 K",
        "└─ 1 0",
    ]
    assert len(result.tree(fold=False).rows) == 3 + 12 * 3
    assert len(result.tree(layer="1.3").rows) == len(result.tree(depth=1).rows) == 3


def test_a_repeated_sequence_folds_and_unequal_blocks_do_not():
    model = nn.Sequential(*(one for _ in range(4) for one in (nn.Linear(8, 8), nn.ReLU())))
    model[0].requires_grad_(False)
    rows = gl.profile(model, torch.randn(2, 8)).tree("name").rows
    assert [row["name"][3:] for row in rows[1:]] == ["0", "1, …, 5 (3x, each)", "2, …, 6 (3x, each)", "7"]


def test_columns_are_chosen_added_renamed_and_sorted(result):
    add = {"share": lambda layer: layer.macs / result.macs}
    table = result.table(
        "name,type,macs", exclude="type", rename={"name": "<b>"}, add=add, sort="-macs", depth=1
    )
    assert table.rows[1] == {"<b>": "1", "macs": 12 * 32 * 64 * 64, "share": 96 / 97}
    assert "&lt;b&gt;" in table._repr_html_()
    assert "1572864" in str(result.table(units=False))
    assert "16.2 KiB" in result.table("memory")._repr_html_()


def test_defaults_come_from_the_settings_file(result, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADLENS_CONFIG", str(path := tmp_path / "settings.toml"))
    path.write_text('[profile]\ncolumns = ["name", "parameters"]\ndepth = 0\nunits = false\n')
    assert str(result.tree()).split()[-2:] == ["(root)", "50496"]
    assert len(result.table(depth=1).rows) == 3
    path.write_text("[profile]\ndeph = 1\n")
    with pytest.raises(ProfileError, match="Did you mean 'depth'"):
        result.table()


def test_files_hold_the_plain_figures(result, tmp_path):
    for name in ("p.csv", "p.xlsx", "p.json"):
        result.save(tmp_path / name)
    headings, *cells = openpyxl.load_workbook(tmp_path / "p.xlsx").active.values
    for rows in (
        list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines())),
        [dict(zip(headings, row, strict=True)) for row in cells],
        json.loads((tmp_path / "p.json").read_text())["layers"],
    ):
        assert [(row["name"], int(row["macs"])) for row in rows] == [
            (one.name, one.macs) for one in result.layers
        ]


def test_latency_skips_the_warm_up_and_is_charged_to_the_slow_layer(monkeypatch):
    now, waits = [0.0], iter([0] * 7 + [100, 100, 1, 2, 3, 9] + [100, 100, 1, 2, 3, 9])

    class Slow(nn.Module):
        def forward(self, x):
            now[0] += next(waits)
            return x

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    result = gl.profile(nn.Sequential(mlp(), Slow()), torch.randn(10, 8), latency=True, warmup=2, repeats=4)
    assert (result["1"].latency, result["1"].latency_spread, result["0"].latency) == (2.5, 2.75, 0)
    assert result.layers[0].throughput == 4


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "zoo.py").write_text(
        "from torch import nn\nprint('loading')\nnumber = 3\n"
        "def words(size=10):\n    return nn.Sequential(nn.Embedding(size, 4), nn.Linear(4, size))\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda line: CliRunner().invoke(main, ["profile", *line.split()])
    sys.modules.pop("zoo", None)


def test_the_command(command, tmp_path):
    done = command("zoo:words --set size=20 --input 2x3 --json --device meta")
    assert (json.loads(done.stdout)["macs"], json.loads(done.stdout)["device"]) == (6 * 4 * 20, "meta")
    done = command("zoo.py:words -i input=2x3:int32 --latency --sort -macs --columns name,macs -o out.csv")
    assert "Inference" in done.stdout
    assert (tmp_path / "out.csv").read_text().split() == ["name,macs", "(root),240", "1,240", "0,0"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("zoo -i 2", "'zoo' must be package.module:name"),
        ("nowhere:f -i 2", "No module named 'nowhere'"),
        ("no.py:f -i 2", "there is no file no.py"),
        ("zoo:word -i 2", "no attribute 'word'"),
        ("zoo:number -i 2", "zoo:number gives a int"),
        ("zoo:words -i 2xx3", "'2xx3' is not a shape"),
        ("zoo:words -i 2:flot", "flot is not a dtype"),
        ("zoo:words -i 2x3:float32", "(2x3 float32 on cpu), in layer 0 (Embedding)"),
        ("zoo:words -i 2 --device tpu9", "cannot use the device"),
        ("zoo:words -i 2 --columns mac", "Did you mean 'macs'"),
        ("zoo:words -i 2 --layer 7", "no layer '7'"),
        ("zoo:words -i 2 -o out.txt", "must end in one of"),
        ("zoo:words -i 2 -o absent/out.csv", "cannot write absent/out.csv"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(command, line, message):
    done = command(line)
    assert done.exit_code == 2
    assert message in done.stderr
