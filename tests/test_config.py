import re
from dataclasses import fields

import pytest

from gradlens_otel.config import SettingError, Settings, load_settings
from tests.support.tools import ROOT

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
    assert "secret" not in str(refusal.value)


def test_the_manual_lists_every_setting():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/settings.md").read_text(), re.M)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == {setting.name for setting in fields(Settings)}
