"""The compose file and the Slurm example."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from gradlens_otel.cli import main
from gradlens_otel.config import load_settings
from tests.support.tools import ROOT, output_of, tool

SBATCH = ROOT / "deploy/slurm/train.sbatch"


@pytest.fixture(scope="module")
def services():
    command = (tool("kubernetes", "docker-compose"), "-f", ROOT / "deploy/docker/compose.yaml", "config")
    return json.loads(output_of(*command, "--format", "json"))["services"]


def mounted(service, root):
    """A folder that holds what the container would see."""
    for volume in service["volumes"]:
        assert Path(volume["source"]).exists()
        link = Path(f"{root}{volume['target']}")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(volume["source"])
    return root


def test_compose_publishes_only_on_loopback_and_holds_no_password(services):
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert "PASSWORD" not in json.dumps(services)
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"


def test_composes_demo_can_be_built_and_takes_its_arguments(services):
    demo = services["demo"]
    assert Path(demo["build"]["context"], demo["build"]["dockerfile"]).is_file()
    _, name, *arguments = demo["command"]
    assert main.commands[name].make_context(name, arguments).params["steps"] > 0


def test_composes_configurations_pass_their_checkers_and_name_its_services(services, tmp_path, promtool):
    def address(name):
        return f"{name}:{services[name]['ports'][0]['target']}"

    prometheus = mounted(services["prometheus"], tmp_path) / "etc/prometheus/prometheus.yml"
    assert "rules found" in output_of(promtool, "check", "config", prometheus)
    alertmanager = mounted(services["alertmanager"], tmp_path) / "etc/alertmanager/alertmanager.yml"
    assert "SUCCESS" in output_of(tool("alertmanager", "amtool"), "check-config", alertmanager)
    config = yaml.safe_load(prometheus.read_text())
    assert config["scrape_configs"][0]["static_configs"] == [{"targets": [address("demo")]}]
    assert config["alerting"]["alertmanagers"][0]["static_configs"] == [
        {"targets": [address("alertmanager")]}
    ]

    root, variables = mounted(services["grafana"], tmp_path), services["grafana"]["environment"]
    provisioning = root / "etc/grafana/provisioning"
    [source] = yaml.safe_load((provisioning / "datasources/prometheus.yml").read_text())["datasources"]
    assert variables[source["url"].removeprefix("$")] == f"http://{address('prometheus')}"
    [provider] = yaml.safe_load((provisioning / "dashboards/gradlens.yml").read_text())["providers"]
    assert len(list(Path(f"{root}{provider['options']['path']}").glob("*.json"))) == 5
    assert Path(f"{root}{variables['GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH']}").is_file()


def sbatch(folder, srun, **variables):
    """Runs the script as the first of two nodes, with that stand-in for srun."""
    for name, script in {"scontrol": "printf 'node1\\nnode2\\n'", "srun": srun}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    job = {"JOB_ID": "71", "JOB_NAME": "tune", "JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": "2"}
    variables |= {f"SLURM_{name}": value for name, value in job.items()}
    variables["PATH"] = f"{folder}:{os.environ['PATH']}"
    return output_of("bash", SBATCH, "train.py", env=variables, cwd=folder).splitlines()


def test_the_sbatch_script_announces_where_its_prometheus_looks(tmp_path, promtool, caplog):
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)$", SBATCH.read_text(), re.M))
    srun = 'echo "$@"; env | grep -E "^(GRADLENS|TORCH)_"'
    command, *lines = sbatch(tmp_path, srun, SLURM_CPUS_PER_TASK=asked["cpus-per-task"])
    assert command.endswith("--rdzv-endpoint=node1:20071 train.py")
    assert command.startswith(f"--cpus-per-task={asked['cpus-per-task']} gradlens-otel run -- torchrun ")
    assert int(asked["cpus-per-task"]) > int(asked["gpus-per-node"])
    variables = dict(line.split("=", 1) for line in lines)
    assert 30 < int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < int(asked["signal"].removeprefix("TERM@"))
    settings = load_settings({}, variables)
    assert (settings.run, settings.host, settings.handle_sigterm, caplog.records) == (
        "tune-71",
        "0.0.0.0",
        True,
        [],
    )
    config = ROOT / "deploy/slurm/prometheus.yml"
    assert f"[{settings.file_sd}/gradlens-*.json]" in config.read_text()
    assert "rules found" in output_of(promtool, "check", "config", config)
    assert Path(settings.directory) == tmp_path / "gradlens-runs"


def test_the_sbatch_script_passes_the_words_to_resume_with_as_they_are(tmp_path):
    text = """--resume {checkpoint} --note "a  b" $HOME *"""
    words = sbatch(tmp_path, """[ "$1" = test ] && exec "$@"; printf '%s\\n' "$@" """, RESUME_WITH=text)
    assert words[:6] == ["gradlens-otel", "run", "--resume-with", text, "--", "torchrun"]
    assert not list((tmp_path / "gradlens-runs").iterdir())


def test_the_sbatch_script_does_not_resume_if_a_node_cannot_see_the_store(tmp_path):
    with pytest.raises(AssertionError, match=f"^Not every node sees {re.escape(str(tmp_path))}/local"):
        sbatch(
            tmp_path,
            '[ "$1" != test ] && echo started',
            RESUME_WITH="--resume {checkpoint}",
            GRADLENS_DIRECTORY=str(tmp_path / "local"),
        )
