import re
import sys
import traceback
from dataclasses import fields
from pathlib import Path
from types import MappingProxyType

import pytest

from gradlens_otel.config import SettingError, Settings, load_settings
from tests.support.tools import ROOT, output_of

FILES = {"a.toml": 'port = 1\nhost = "file"\nrun = "é"\n', "a.yaml": "port: 1\nhost: file\nrun: é\n"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_an_argument_beats_a_variable_which_beats_the_file(name, encoding, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    environ = {"GRADLENS_CONFIG": str(tmp_path / name), "GRADLENS_PORT": "2", "GRADLENS_HOST": "variable"}
    settings = load_settings({"port": 3, "host": None}, environ)
    assert (settings.port, settings.host, settings.run, settings.serve) == (3, "variable", "é", True)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.toml", "prot = 1", "Did you mean 'port'"),
        ("a.toml", "port = ", "line 1|end of document"),
        ("a.yaml", "port: high", "port must be a whole number"),
        ("a.yaml", "detectors:\n\tspike: false", r"'\\t'.*line 2"),
        ("a.yaml", "- port", "names with values"),
        ("a.yaml", "run: !!python/object/apply:os.getcwd []", "cannot read"),
        ("a.json", "{}", r"\.toml, \.yaml or \.yml"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(SettingError, match=f"{name}: .*({cause})"):
        load_settings({}, {"GRADLENS_CONFIG": str(tmp_path / name)})


@pytest.mark.parametrize("name", ["°C×2→µ", "_1✓→", "q[iT!q^hg<biXh~+aMlC;"])  # noqa: RUF001
def test_utf_8_that_looks_like_another_encoding_is_read_as_it_is(name, tmp_path):
    (tmp_path / "a.toml").write_text(f'run = "{name}"\n', "utf-8")
    assert load_settings({}, {"GRADLENS_CONFIG": str(tmp_path / "a.toml")}).run == name


def test_an_unknown_variable_only_warns_and_those_of_kubernetes_are_ignored(caplog):
    injected = {
        "GRADLENS_PORT": "tcp://10.0.0.1:80",
        "GRADLENS_SERVICE_HOST": "x",
        "GRADLENS_PORT_80_TCP_PORT": "80",
    }
    assert load_settings({}, injected | {"GRADLENS_HOTS": "x"}) == Settings()
    [warning] = caplog.messages
    assert "Did you mean 'GRADLENS_HOST'" in warning


def test_a_refusal_does_not_show_a_secret():
    with pytest.raises(SettingError, match="webhook must be an address") as refusal:
        load_settings({"webhook": "hooks.example/secret"}, {})
    assert "secret" not in "".join(traceback.format_exception(refusal.value, limit=0))


@pytest.mark.parametrize(
    ("name", "given", "variable", "value"),
    [
        ("serve", False, " Off ", False),
        ("total_steps", 1000, "1_000", 1000),
        ("peak_flops", "989e12", "989e12", 989e12),
        ("linger", 2, "2", 2.0),
        ("directory", Path(" é\udcff"), " é\udcff", " é\udcff"),
        ("trackers", "", "[]", None),
        ("signals", {"mfu": False}, "{mfu: off}", {"mfu": False}),
        ("deep", ("a", "b"), "a,b", "a,b"),
        ("detectors", MappingProxyType({"spike": False}), "{spike: off}", {"spike": False}),
    ],
)
def test_a_value_is_taken_in_its_usual_forms(name, given, variable, value):
    for settings in (
        load_settings({name: given}, {}),
        load_settings({}, {f"GRADLENS_{name.upper()}": variable}),
    ):
        assert repr(getattr(settings, name)) == repr(value)


@pytest.mark.parametrize(
    ("name", "given", "need"),
    [
        ("serve", 1, "true or false"),
        ("port", True, "a whole number"),
        ("port", 70000, "at most 65535"),
        ("total_steps", 0, "at least 1"),
        ("stall_after", 0, "above 0"),
        ("linger", "5", "a number"),
        ("linger", float("inf"), "finite"),
        ("run", 7, "text"),
        ("run", " ", "some text"),
        ("profile", ["a"], "a dict"),
        ("precision", "fp16", "one of float32, tf32, float16, bfloat16, float8"),
    ],
)
def test_a_wrong_value_is_refused_with_what_it_must_be(name, given, need):
    with pytest.raises(SettingError) as refusal:
        load_settings({name: given}, {})
    assert str(refusal.value) == f"watch(): {name} must be {need}, not {given!r}."


def test_the_command_line_starts_without_what_is_slow_to_import():
    script = "import sys, gradlens_otel.cli, gradlens_otel.config as c; c.load_settings({}, {}); print(*sys.modules)"
    assert not {"pydantic", "numpy", "torch", "urllib3"} & set(
        output_of(sys.executable, "-c", script).split()
    )


def test_the_manual_lists_every_setting():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/settings.md").read_text().split("\n## ")[0], re.M)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == {setting.name for setting in fields(Settings)}


@pytest.mark.parametrize(
    "typed",
    ["1.10", "0042", "0123456", "0x1F", "1_000", "+1", "12:30", "1.0e+3", ".inf", "no", "true", "2026-01-02"],
)
def test_a_label_in_yaml_is_what_was_typed(typed, tmp_path):
    (file := tmp_path / "a.yaml").write_text(f"serve: no\nlabels:\n  <<: {{on: {typed}}}\n  b: {typed}\n")
    settings = load_settings({}, {"GRADLENS_CONFIG": str(file)})
    assert (settings.labels, settings.serve) == ({"on": typed, "b": typed}, False)
    assert load_settings({}, {"GRADLENS_LABELS": f"{{b: {typed}}}"}).labels == {"b": typed}


def test_a_label_in_toml_keeps_its_digits(tmp_path):
    (file := tmp_path / "a.toml").write_text("linger = 1.50\n[labels]\nrelease = 1.10\ncommit = 1234e56\n")
    settings = load_settings({}, {"GRADLENS_CONFIG": str(file)})
    assert (settings.labels, settings.linger) == ({"release": "1.10", "commit": "1234e56"}, 1.5)


def test_a_number_in_yaml_is_decimal_or_refused(tmp_path):
    environ = {"GRADLENS_CONFIG": str(file := tmp_path / "a.yaml")}
    file.write_text("total_steps: 010_000\nport: 0x50\nlinger: 1.5\nlimits: {kl: {above: 010}}\n")
    found = load_settings({}, environ)
    assert (found.total_steps, found.port, found.linger) == (10_000, 80, 1.5)
    assert found.limits == {"kl": {"above": 10}}
    file.write_text("stall_after: 1:30\n")
    with pytest.raises(SettingError, match="stall_after must be a number, not '1:30'"):
        load_settings({}, environ)
