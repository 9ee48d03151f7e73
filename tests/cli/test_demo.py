"""The demo, from each way of installing the package, outside the checkout."""

import os
import site
import subprocess
import sys
import venv

import pytest

from gradlens_otel.cli.demo import FAULT_NAMES
from gradlens_otel.demo.show import SHOWN
from tests.support.tools import ROOT, output_of


def test_the_command_offers_every_fault():
    assert set(FAULT_NAMES) == set(SHOWN)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo(source, tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # The dependencies are this environment's. Its .pth files, and so the checkout, stay out of sight.
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    install = ("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package)
    output_of(python, *install, cwd=tmp_path)
    imported = output_of(python, "-c", "import gradlens_otel; print(gradlens_otel.__file__)", cwd=tmp_path)
    assert imported.startswith(str(packages))

    command = [tmp_path / "venv/bin/gradlens-otel", "demo", "--steps", "120", "--fault", "poisoned_weight"]
    environ = os.environ | {"GRADLENS_PORT": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "http://127.0.0.1:" in done.stderr + done.stdout
    assert "critical nonfinite" in done.stderr + done.stdout
    output_of(tmp_path / "venv/bin/gradlens-otel", "assets", "assets", cwd=tmp_path)
    assert (tmp_path / "assets/deploy/prometheus/alerts.yml").is_file()
