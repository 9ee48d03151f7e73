"""The Dockerfile, built by buildah on a stand-in for its base: a minimal Debian, kept in .tools."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from gradlens_otel import catalog
from scripts.fetch_tools import TOOLS, debian_mirror
from tests.support.tools import ROOT, missing, output_of, running, wait_for
from tests.support.web import answers, free_port, scrape


def stand_in_system():
    system = TOOLS / "stand-in-base"
    if not system.exists():
        shutil.rmtree(partial := TOOLS / "stand-in-base.partial", ignore_errors=True)
        output_of(
            "debootstrap",
            "--variant=minbase",
            "--include=python3,python3-pip",
            "bookworm",
            partial,
            debian_mirror(),
        )
        partial.rename(system)
    return system


@pytest.fixture
def buildah(tmp_path, monkeypatch):
    if not (
        shutil.which("buildah") and shutil.which("debootstrap") and debian_mirror() and os.geteuid() == 0
    ):
        missing("this needs root on Debian, with buildah and debootstrap")
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    command = [
        "buildah",
        "--root",
        tmp_path / "store",
        "--runroot",
        tmp_path / "run",
        "--storage-driver",
        "overlay",
    ]
    yield command
    output_of(*command, "rm", "--all")
    output_of(*command, "rmi", "--all", "--force")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_image_builds_and_runs_the_demo_as_nobody_and_can_be_scraped(buildah, tmp_path):
    # The build reaches no index: pip in the base takes the wheels that are fetched here.
    pip = [sys.executable, "-m", "pip", "download", "--python-version=3.11", "--only-binary=:all:"]
    output_of(
        *pip,
        "--constraint",
        ROOT / "requirements-test.txt",
        "--dest",
        tmp_path / "wheels",
        f"{ROOT}[otlp]",
        "hatchling",
    )
    base = output_of(*buildah, "from", "scratch").strip()
    output_of(*buildah, "add", "--quiet", base, stand_in_system(), "/")
    variables = ("PATH=/usr/local/bin:/usr/bin:/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels")
    output_of(*buildah, "config", *(f"--env={one}" for one in variables), base)
    output_of(*buildah, "commit", "--quiet", "--rm", base, "localhost/base")
    build = (
        "--pull-never",
        "--format=docker",
        "--build-arg=BASE=localhost/base",
        f"--volume={tmp_path}/wheels:/wheels:ro",
    )
    output_of(
        *buildah, "bud", *build, "--tag=localhost/demo", "--file", ROOT / "deploy/docker/Dockerfile", ROOT
    )

    config = json.loads(output_of(*buildah, "inspect", "localhost/demo"))["Docker"]["config"]
    assert "GRADLENS_HOST=0.0.0.0" in config["Env"]
    container, port = output_of(*buildah, "from", "--pull-never", "localhost/demo").strip(), free_port()
    # The container shares this machine's network.
    inside = [
        *buildah,
        "run",
        "--env=GRADLENS_HOST=127.0.0.1",
        f"--env=GRADLENS_PORT={port}",
        container,
        "--",
    ]
    assert output_of(*inside, "id", "-u") == "65532\n"
    health_check, url = [*inside, *config["Healthcheck"]["Test"][1:]], f"http://127.0.0.1:{port}"
    assert subprocess.run(health_check, capture_output=True).returncode
    demo = [*inside, *config["Cmd"], "--steps", "100000"]
    with running(demo, tmp_path / "demo.log", lambda: answers(f"{url}/healthz"), 120) as process:
        try:
            wait_for(lambda: scrape(url).value(catalog.GRADIENT_NORM))
            output_of(*health_check)
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
