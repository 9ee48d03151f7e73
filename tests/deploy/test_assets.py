import os
import sys
import zipfile

from click.testing import CliRunner

from gradlens_otel.cli import main
from tests.support.tools import ROOT, output_of, tool


def test_a_wheel_writes_out_what_the_checkout_has(tmp_path):
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
    script = (
        "import gradlens_otel.cli as cli; assert 'installed' in cli.__file__; cli.main(['assets', 'out'])"
    )
    output_of(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "installed"})
    assert CliRunner().invoke(main, ["assets", str(tmp_path / "editable")]).exit_code == 0

    def content(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    assert content(tmp_path / "out") == content(tmp_path / "editable")
    assert len(list((tmp_path / "out/grafana/dashboards").iterdir())) == 5
    output_of(tool("kubernetes", "helm"), "lint", "--strict", tmp_path / "out/deploy/helm/gradlens-otel")
    output_of(
        tool("prometheus-2", "promtool"), "check", "config", tmp_path / "out/deploy/prometheus/prometheus.yml"
    )


def test_a_changed_file_is_kept_unless_forced(tmp_path):
    def assets(*flags):
        return CliRunner().invoke(main, ["assets", str(tmp_path), *flags])

    assert assets().exit_code == assets().exit_code == 0
    (rules := tmp_path / "deploy/prometheus/alerts.yml").write_text("mine")
    refused = assets()
    assert (refused.exit_code, rules.read_text()) == (2, "mine")
    assert "alerts.yml would lose changes" in refused.output
    assert assets("--force").exit_code == 0
    assert "GradlensRunDied" in rules.read_text()


def test_a_folder_that_cannot_be_made_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    done = CliRunner().invoke(main, ["assets", str(tmp_path / "file" / "out")])
    assert done.exit_code == 2
    assert "Not a directory" in done.output
