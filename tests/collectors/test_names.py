"""Names from the loop may be of any length and number, and still cost little."""

import json

import pytest
import torch

import gradlens_otel as gl
from tests.support.training import mlp, serve, train, watch
from tests.support.web import scrape

LONG = ["x" * 40_000 + ending for ending in "ab"]


def warnings(caplog):
    said = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert all(len(message) < 1000 for message in said)
    return len(said)


def are_short_and_distinct(names, longest=1024):
    names = {name for name in names if "xxx" in name}
    return len(names) == 2 and max(map(len, names)) <= longest


def test_long_names_of_metrics_are_shortened(caplog):
    with serve(mlp()) as monitor:
        for _ in range(3):
            monitor.log(1.0, {LONG[0]: 1, LONG[1]: 2, "short": 3})
        exported = scrape(monitor.url).by("name", "gradlens_custom")
    assert exported == monitor.get_stats()["custom_metrics"]
    assert sorted(exported.values()) == [1, 2, 3]
    assert are_short_and_distinct(exported)
    assert warnings(caplog) == 1


def test_a_long_text_in_place_of_a_number_gets_a_short_warning(caplog):
    with watch(mlp()) as monitor:
        monitor.log(LONG[0])
    assert warnings(caplog) == 1


def test_the_first_thousand_metrics_are_kept(caplog):
    with watch(mlp()) as monitor:
        for step in range(30):
            monitor.log(1.0, {"steady": step} | {f"sample_{step}_{row}": 1 for row in range(100)})
    history = monitor.get_history()["custom_metrics"]
    assert len(set().union(*history)) == 1000
    assert history[-1] == {"steady": 29}
    assert sum("first 1,000" in message for message in caplog.messages) == 1


def test_phases_are_short_and_few(caplog):
    with serve(mlp()) as monitor:
        for name in (*LONG, *LONG, *range(100)):
            with monitor.phase(name):
                pass
        phases = scrape(monitor.url).by("phase", "gradlens_phase_seconds_total")
    assert are_short_and_distinct(phases)
    assert len(phases) == 17
    assert warnings(caplog) == 2


def test_names_of_statistics_are_short_and_few(caplog):
    model = mlp()
    with watch(model) as monitor:
        monitor.metric("weight")(lambda _: dict.fromkeys((*LONG, *(f"own_{n}" for n in range(200))), 1.0))
        train(model, monitor, 1)
    names = monitor.get_stats()["statistics"]
    assert are_short_and_distinct(names, len("weight.") + 1024)
    assert sum("own_" in name for name in names) == 98
    assert warnings(caplog) == 2


def test_long_paths_of_checkpoints_are_shortened(caplog):
    with watch(mlp(), store=True) as monitor:
        for path in (*LONG, "y" * 1024):
            monitor.log(1.0)
            monitor.checkpoint(path)
    paths = [one.path for one in gl.open_run(monitor.directory).checkpoints()]
    assert are_short_and_distinct(paths, 1024)
    assert "y" * 1024 in paths


def marked(marks, **settings):
    """Gives each step's tags, and the size of the store."""
    with watch(mlp(), store=True, **settings) as monitor:
        for step, tags in enumerate(marks):
            monitor.mark(**tags)
            monitor.log(None)
            if step % 200 == 0:
                monitor.get_stats()  # or the queue would drop steps
    steps = gl.open_run(monitor.directory).steps()
    assert steps["step"][-1] == len(marks)
    columns = {name.removeprefix("tag."): steps[name] for name in steps if name.startswith("tag.")}
    rows = [
        {name: column[row] for name, column in columns.items() if column[row] is not None}
        for row in range(len(steps["step"]))
    ]
    return rows, sum(file.stat().st_size for file in monitor.directory.iterdir())


def test_long_tags_are_shortened():
    rows, _ = marked([{LONG[0]: LONG[0]}, {LONG[0]: None, LONG[1]: LONG[1]}])
    assert are_short_and_distinct(name for row in rows for name in row)
    assert are_short_and_distinct(value for row in rows for value in row.values())


@pytest.mark.parametrize("value", ["done", "e" * 40_000], ids=["short", "long"])
def test_the_smallest_store_keeps_its_cap_under_marks_of_every_step(value, caplog):
    rows, size = marked([{"epoch": step, f"part_{step}": value} for step in range(2500)], store_megabytes=1)
    assert size <= 1e6
    assert rows[-1]["epoch"] == 2499
    assert len(json.dumps(rows[-1])) <= 4096
    assert 1 <= warnings(caplog) <= 3


def test_a_run_has_a_hundred_names_of_tags():
    rows, _ = marked([{f"part_{step}": None, f"part_{step + 1}": True} for step in range(300)])
    assert len(set().union(*rows)) == 99  # and part_0


@pytest.mark.parametrize(
    "value", ["é" * 1000, 10**5000, torch.ones((), device="meta")], ids=["wide", "vast", "device"]
)
def test_a_value_that_cannot_be_kept_removes_its_tag_and_nothing_else(value, caplog):
    rows, _ = marked([{"stage": "warm", "mix": 1}, *[{"mix": value}] * 6, {"mix": 2}])
    assert rows == [{"stage": "warm", "mix": 1}, *[{"stage": "warm"}] * 6, {"stage": "warm", "mix": 2}]
    assert warnings(caplog) == 1
