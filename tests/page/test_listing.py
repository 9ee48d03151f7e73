"""The list of runs, the comparison of two, and a monitor in a notebook."""

import json
from base64 import b64decode

import numpy as np
import pytest
from click.testing import CliRunner

import gradlens_otel as gl
from gradlens_otel.cli import main
from gradlens_otel.diagnosis.comparison import compare
from gradlens_otel.history.store.reader import Reader, locate
from gradlens_otel_exporters.page import views
from tests.page.names import HOSTILE
from tests.support.training import mlp, train, watch


def test_runs_lists_every_state_with_its_own_verdict_and_trouble_first(many):
    rows = [
        json.loads(line)
        for line in CliRunner().invoke(main, ["runs", str(many), "--json"]).stdout.splitlines()
    ]
    assert [(one["run"], one["state"], one["verdict"]) for one in rows] == [
        (HOSTILE[0], "failed", "critical"),
        ("hooked", "finished", "critical"),
        ("killed", "lost", "critical"),
        ("damaged", "unreadable", "unknown"),
        *((name, "finished", "healthy") for name in ("restarted", "other-seed", "base")),
    ]
    assert (rows[-1]["step"], rows[-1]["loss"]) == (200, gl.open_run(many / "base").steps()["loss"][-1])
    assert (rows[1]["incident"]["layer"], rows[-2]["objective"]) == ("blocks.1.feed_forward", "eval_loss")
    assert "team=speech" in CliRunner().invoke(main, ["runs", str(many)]).stdout.splitlines()[-1]
    assert CliRunner().invoke(main, ["runs", str(many / "typo")]).exit_code == 2


def compared(many, one, other):
    return compare(*(Reader(locate(many / name)) for name in (one, other)))


def test_equal_runs_part_at_the_step_and_the_layer_of_the_fault(many):
    found = compared(many, "hooked", "base")
    assert (found.parting, found.layer[0]) == ((120, "grad_norm", True), "blocks.1.feed_forward")
    assert compared(many, "base", "base")[1:] == (None, None, [])


def test_runs_of_other_seeds_part_beyond_their_noise_and_show_their_settings(many):
    found = compared(many, "other-seed", "base")
    assert (found.parting.exact, found.parting.step < 120) == (False, True)
    assert {("highest learning rate", "0.0001", "0.001"), ("weight_decay", "0.1", "0.01")} <= set(
        found.settings
    )


def test_a_blocks_curve_is_the_norm_of_its_layers(many):
    _, layers, values = gl.open_run(many / "base").layers()
    expected = np.linalg.norm(values[:, [name.startswith("blocks.1.") for name in layers]], axis=1)
    (piece,) = dict(views.layer(Reader(locate(many / "base")), {"name": "blocks.1"})["curves"])[
        "gradient_norm"
    ]
    assert np.frombuffer(b64decode(piece["y"])) == pytest.approx(expected)


def test_a_monitor_shows_its_verdict_and_curves_in_a_notebook():
    with watch(model := mlp(), run=HOSTILE[0]) as monitor:
        train(model, monitor, 30)
        shown = monitor._repr_html_()
    assert ("Verdict: healthy" in shown, shown.count("<polyline"), HOSTILE[0] in shown) == (True, 2, False)
    assert watch(model, enabled=False)._repr_html_() is None
