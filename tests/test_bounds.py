"""Settings past a limit get a short refusal, whichever way they come in."""

import os
import threading
from functools import reduce

import pytest

from gradlens_otel import bounds
from gradlens_otel.config import SettingError, load_settings, suggestion
from gradlens_otel.detectors.detection import Detection
from gradlens_otel_exporters.http.access import read_token, tls_context


def refusal(function, *arguments):
    with pytest.raises(SettingError) as raised:
        function(*arguments)
    assert len(str(raised.value)) < 2000
    return str(raised.value)


def from_file(path, text=None):
    if text is not None:
        path.write_text(text)
    return load_settings({}, {"GRADLENS_CONFIG": str(path)})


def doubling(template):
    """Forty anchors, each of which is the one before it twice."""
    return (
        "{k0: &k0 {a: 1}, " + ", ".join(f"k{n + 1}: &k{n + 1} {template % (n, n)}" for n in range(40)) + "}"
    )


YAML = {
    "lists": ("[" * 3000 + "]" * 3000, "16 levels"),
    "aliases": (doubling("[*k%d, *k%d]"), "10,000 values"),
    "merge keys": (doubling("{<<: [*k%d, *k%d]}"), "10,000 values"),
    "itself": ("&own {a: *own}", "10,000 values"),
    "repeated text": ("{a: &text " + "x" * 4000 + ", b: [*text, *text]}", "8,192 characters"),
    "hexadecimal": ("{a: 0x" + "f" * 5000 + "}", "30 digits"),
}
FILES = {f"{name}.yaml": (f"profile: {text}", limit) for name, (text, limit) in YAML.items()} | {
    "base 60.yaml": ("linger: " + "1:" * 100_000 + "1", "8,192 characters"),
    "float.yaml": ("linger: " + "1:" * 500 + "1.5", "must be a number"),
    "tag.yaml": ("serve: !!bool perhaps", "wrongly written"),
    "name.yaml": ("? " + "x" * 100_000 + "\n: 1", "8,192 characters"),
    "large.yaml": ("# a remark\n" * 30_000, "262,144 bytes"),
    "arrays.toml": ("profile = " + "[" * 3000 + "]" * 3000, "16 levels"),
    "some tables.toml": ("[profile" + ".a" * 20 + "]", "16 levels"),
    "dotted key.toml": ("profile" + ' . "a".b' * 20_000 + " = 1", "16 levels"),
    "number.toml": ("linger = 1" + "0" * 500, "30 digits"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(tmp_path, name):
    text, limit = FILES[name]
    assert limit in refusal(from_file, tmp_path / name, text)


@pytest.mark.parametrize("name", YAML)
def test_a_variable_past_a_limit(name):
    text, limit = YAML[name]
    assert limit in refusal(load_settings, {}, {"GRADLENS_DETECTORS": text})


ARGUMENTS = {
    "run": ("x" * 1025, "1,024 characters"),
    "host": ("x" * 1025, "1,024 characters"),
    "directory": ("x" * 9000, "8,192 characters"),
    "deep": (["a", "b," + "[" * 2000], "1,024 characters"),
    "linger": (10**5000, "30 digits"),
    "profile": (reduce(lambda inner, _: {"a": inner}, range(5000), {}), "16 levels"),
    "detectors": (reduce(lambda inner, _: [inner] * 50, range(10), []), "10,000 values"),
    "port": (list(range(9000)), "a whole number"),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_past_a_limit(name):
    value, limit = ARGUMENTS[name]
    assert limit in refusal(load_settings, {name: value}, {})


def test_what_is_within_the_limits_is_taken_as_it_is(tmp_path):
    layers = [f"model.decoder.layers.{number}.self_attention.query" for number in range(3000)]
    settings = load_settings({"run": "é" * 1024, "deep": layers, "flops_per_step": 10**24}, {})
    assert (settings.run, settings.deep.split(","), settings.flops_per_step) == ("é" * 1024, layers, 1e24)
    text = "detectors: {loss_divergence: &calm {patience: 9}, loss_collapse: {<<: *calm, recovery: 4}}"
    assert from_file(tmp_path / "a.yaml", text).detectors["loss_collapse"] == {"patience": 9, "recovery": 4}


@pytest.mark.parametrize(
    "detectors",
    [
        {"x" * 5000: True},
        {"spike": [0] * 5000},
        {"spike": {"x" * 5000: 1}},
        {"exploding_gradients": {"patience": 1e300}},
    ],
    ids=["kind", "table", "threshold", "count"],
)
def test_a_wrong_threshold_is_refused_briefly(detectors):
    assert len(refusal(Detection, detectors)) < 500


@pytest.mark.parametrize(
    "value", ['"sesame', "*sesame", "!sesame x", "!!int sesame", "sesame: x", "[sesame]"]
)
def test_a_broken_file_does_not_show_its_token(tmp_path, value):
    assert "sesame" not in refusal(from_file, tmp_path / "a.yaml", f"token: {value}\n")


def test_suggestions_and_warnings_are_short(caplog):
    assert len(suggestion("ab" * 50_000, ["ba" * 50_000, *map(str, range(50_000))])) < 1100
    load_settings({}, {"GRADLENS_" + "X" * 100_000: "1"})
    assert 0 < len(caplog.text) < 2000


@pytest.mark.parametrize(
    "read",
    [
        from_file,
        lambda path: read_token(load_settings({"token_file": path}, {})),
        lambda path: tls_context(load_settings({"tls_certificate": path}, {})),
    ],
    ids=["settings", "token", "certificate"],
)
def test_a_file_without_an_end_is_refused(tmp_path, monkeypatch, read):
    monkeypatch.setattr(bounds, "PIPE_SECONDS", 0.05)
    os.mkfifo(silent := tmp_path / "silent.yaml")
    (endless := tmp_path / "endless.yaml").symlink_to("/dev/zero")
    for path in (silent, endless):
        assert "limit" in (said := refusal(read, path)) or "at most" in said


def test_a_pipe_that_ends_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "PIPE_SECONDS", 60)
    os.mkfifo(pipe := tmp_path / "token")
    threading.Timer(0.1, pipe.write_text, ["sesame\n"]).start()
    assert read_token(load_settings({"token_file": pipe}, {})) == "sesame"


def test_a_settings_file_in_a_lost_working_directory_is_refused(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert "gradlens.toml: cannot read the settings" in refusal(from_file, "gradlens.toml")
