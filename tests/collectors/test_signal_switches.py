"""The setting `signals`."""

import re

import pytest
import torch

import gradlens_otel as gl
from gradlens_otel.collectors.signals.sampler import SIGNALS
from gradlens_otel.diagnosis.explanation import PENDING
from tests.support.tools import ROOT
from tests.support.training import loss_of, mlp, serve, train, watch
from tests.support.web import scrape

NAMES = {kind.name for kind in SIGNALS}
SERIES = {
    "activations": ("layer_activation", "layer_sparsity"),
    "dead_units": ("layer_dead_units",),
    "weights": ("layer_weight", "layer_update"),
    "optimizer_state": ("layer_adam",),
    "mfu": ("flops", "mfu"),
}


def exported(**signals):
    with serve(model := mlp(), activations_every=1, peak_flops=1e12, signals=signals) as monitor:
        train(model, monitor, 40, torch.optim.Adam(model.parameters()))
        monitor.get_stats()
        samples = scrape(monitor.url).samples
    assert not any(one.value for one in samples if one.name == "gradlens_errors_total")
    return {one.name for one in samples if re.search("layer_|flops|mfu", one.name)}


@pytest.fixture(scope="module")
def everything():
    return exported()


@pytest.mark.parametrize("name", SERIES)
def test_a_signal_that_is_off_takes_its_own_series_and_no_others(name, everything):
    own = {one for one in everything if any(word in one for word in SERIES[name])}
    assert own
    assert exported(**{name: False}) == everything - own


@pytest.mark.parametrize("off", [NAMES, {"attention"}], ids=["all", "attention"])
def test_a_signal_that_is_off_is_never_made(off, monkeypatch, caplog):
    for kind in SIGNALS:
        if kind.name in off:
            monkeypatch.setattr(kind, "__init__", lambda *_: pytest.fail("it was made"))
    with watch(model := mlp(), activations_every=1, signals=dict.fromkeys(off, False)) as monitor:
        train(model, monitor, 5)
        assert monitor.get_stats()["global_grad_norm"] > 0
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"signals": {"atention": False}}, "Did you mean 'attention'"),
        ({"signals": {"attention": "off"}}, "signals.attention must be true or false"),
        ({"signals": {"deep": False}, "deep": "0"}, "deep needs the signal 'deep'"),
    ],
)
def test_a_wrong_switch_is_refused(settings, words):
    with pytest.raises(gl.SettingError, match=words):
        watch(mlp(), **settings)


def test_what_needs_a_signal_that_is_off_says_so():
    with watch(mlp(), signals={"deep": False, "blame": False}) as monitor:
        with pytest.raises(gl.SettingError, match=r"explain\(layer\) needs the signal 'blame'"):
            monitor.explain("0")
        with pytest.raises(gl.SettingError, match=r"metric\(\) needs the signal 'deep'"):
            monitor.metric("output")(torch.mean)


def test_an_incident_promises_no_measurement_that_is_off():
    with watch(model := mlp(), signals={"blame": False}, detectors={"not_learning": {"steps": 5}}) as monitor:
        model[0].register_forward_hook(lambda module, inputs, output: output.detach())
        for _ in range(20):
            loss = loss_of(model)
            loss.backward()
            model.zero_grad()
            monitor.log(loss)
        [told] = [one for one in monitor.explain() if one.incident.kind == "not_learning"]
        assert PENDING not in told.evidence


def test_the_manual_lists_every_signal():
    section = (ROOT / "docs/settings.md").read_text().split("\n## Signals")[1].split("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)`", section, re.M)) == NAMES
