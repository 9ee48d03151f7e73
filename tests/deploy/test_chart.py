"""What the chart renders. test_cluster.py installs it."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from torch.distributed.launcher import LaunchConfig

from gradlens_otel import __version__
from gradlens_otel.config import load_settings
from gradlens_otel.rules.alerts import alert_rules
from gradlens_otel.rules.options import RuleOptions
from tests.support.stack import SHIPPED_RULES
from tests.support.tools import ROOT, output_of, tool

CHART = ROOT / "deploy/helm/gradlens-otel"
EVERYTHING = ("--values", Path(__file__).with_name("everything.yaml"))
JOB = "job.enabled=true,job.image=a,job.command={a.py}"


def render(*flags, release="a"):
    objects = {}
    for one in yaml.safe_load_all(output_of(tool("kubernetes", "helm"), "template", release, CHART, *flags)):
        objects.setdefault(one["kind"], []).append(one)
    return objects


def command_of(container, variables):
    """The words that a kubelet starts: $$ is $, and $(NAME) is that variable, if there is one."""

    def expanded(match):
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    words = container["command"] + container["args"]
    return [re.sub(r"\$\$|\$\(([^)]*)\)", expanded, word) for word in words]


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_by_default_there_are_the_monitor_the_rules_and_the_dashboards_unchanged():
    objects = render()
    assert set(objects) == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    assert objects["PrometheusRule"][0]["spec"] == yaml.safe_load(SHIPPED_RULES.read_text())
    assert objects["PodMonitor"][0]["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    assert all(one["metadata"]["labels"]["grafana_dashboard"] == "1" for one in objects["ConfigMap"])
    shipped = {
        file.name: yaml.safe_load(file.read_text()) for file in (ROOT / "grafana/dashboards").iterdir()
    }
    assert {
        name: yaml.safe_load(text) for one in objects["ConfigMap"] for name, text in one["data"].items()
    } == shipped


def test_changed_rules_match_the_generators_and_pass_promtool(promtool, tmp_path):
    spec = render(*EVERYTHING)["PrometheusRule"][0]["spec"]
    options = RuleOptions(
        grafana_url="https://grafana.example", runbook_url="https://wiki.example/runbook", died_after="15m"
    )
    assert spec["groups"][1]["rules"][0]["record"] == "gradlens:target:reached"
    assert spec["groups"][0]["rules"] == [
        one for one in alert_rules(options) if one["alert"] != "GradlensLossPlateau"
    ]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))
    assert "rules found" in output_of(promtool, "check", "rules", tmp_path / "rules.yml")


def test_without_the_operator_there_are_annotations_and_a_rule_file():
    objects = render(*EVERYTHING, "--set", "operator.enabled=false,alertmanagerConfig.enabled=false")
    assert not {"PodMonitor", "PrometheusRule"} & set(objects)
    assert objects["Job"][0]["spec"]["template"]["metadata"]["annotations"]["prometheus.io/scrape"] == "true"
    [rules] = [one["data"]["alerts.yml"] for one in objects["ConfigMap"] if "alerts.yml" in one["data"]]
    assert yaml.safe_load(rules) == render(*EVERYTHING)["PrometheusRule"][0]["spec"]


def test_the_jobs_settings_are_valid_and_its_host_names_fit_the_longest_release(caplog):
    [job] = render(*EVERYTHING, "--set", "job.nodes=1000", release="a.b" + "c" * 50)["Job"]
    assert len(job["metadata"]["name"] + "-999") <= 63
    variables = {
        one["name"]: one.get("value", "") for one in job["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    settings = load_settings({}, variables)
    assert (settings.host, settings.handle_sigterm, caplog.records) == ("0.0.0.0", True, [])


@pytest.mark.parametrize(
    ("values", "failed_pods"),
    [("job.nodes=8", 48), ("job.nodes=8,job.restarts=2", 16), ("job.nodes=8,job.backoffLimit=0", 0)],
)
def test_a_restart_is_a_failed_pod_on_every_node(values, failed_pods):
    assert render(*EVERYTHING, "--set", values)["Job"][0]["spec"]["backoffLimit"] == failed_pods


@pytest.mark.parametrize(
    "text", ["", "--resume {checkpoint}", """-r "{checkpoint}" a: 'b' #$(HOME) $$ {{ . }}"""]
)
def test_the_job_runs_under_the_parent_and_the_words_to_resume_with_stay_text(text):
    [job] = render("--set", JOB, "--set-literal", f"job.resumeWith={text}")["Job"]
    [container] = job["spec"]["template"]["spec"]["containers"]
    words = command_of(container, {"HOME": "/tmp", "JOB_COMPLETION_INDEX": "0"})
    options = ["--resume-with", text] if text else []
    assert words[: words.index("torchrun")] == ["gradlens-otel", "run", *options, "--"]
    assert ("--node-rank=0" in words, words[-1]) == (True, "a.py")


@pytest.mark.parametrize(("version", "policy"), [("1.28.0", None), ("1.29.0-eks", "Failed")])
def test_a_pod_that_resumes_waits_for_the_one_before_it_where_kubernetes_can(version, policy):
    [job] = render(*EVERYTHING, "--kube-version", version)["Job"]
    assert job["spec"].get("podReplacementPolicy") == policy


@pytest.mark.parametrize(
    ("values", "mode"),
    [
        ("job.nodes=1", "ReadWriteOnce"),
        ("job.nodes=2", "ReadWriteMany"),
        ("job.persistence.accessMode=ReadWriteMany", "ReadWriteMany"),
    ],
)
def test_the_store_is_on_a_claim_that_all_nodes_can_mount(values, mode):
    objects = render("--set", f"{JOB},{values}")
    [claim], [job] = objects["PersistentVolumeClaim"], objects["Job"]
    assert claim["spec"]["accessModes"] == [mode]
    volume = {"name": "runs", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
    assert volume in job["spec"]["template"]["spec"]["volumes"]


@pytest.mark.parametrize(
    "values",
    [
        "job.persistence.existingClaim=ours",
        "job.persistence.enabled=false,job.env[0].name=GRADLENS_DIRECTORY,job.env[0].value=/ours",
    ],
)
def test_a_job_may_resume_from_a_store_of_the_users_own(values):
    objects = render(*EVERYTHING, "--set", f"job.nodes=2,{values}")
    assert "PersistentVolumeClaim" not in objects
    assert "--resume-with" in objects["Job"][0]["spec"]["template"]["spec"]["containers"][0]["command"]


def test_torchrun_waits_for_nearly_all_of_the_grace_period(monkeypatch):
    [job] = render(*EVERYTHING, "--set", "job.terminationGracePeriodSeconds=300")["Job"]
    for one in job["spec"]["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(one["name"], one.get("value", ""))
    if not hasattr(config := LaunchConfig(1, 1, 1), "shutdown_timeout"):
        pytest.skip("this torchrun always waits 30 seconds")
    assert config.shutdown_timeout == 295


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("podMonitor.intervall=5s", "intervall"),
        ("podMonitor.interval=5sec", "interval"),
        ("job.runAsUser=0", "runAsUser"),
        ("job.enabled=true", "job.image is needed"),
        ("job.enabled=true,job.image=a", "job.command is needed"),
        (f"{JOB},job.resumeWith=--resume", "must contain {checkpoint}"),
        (f"{JOB},job.resumeWith=-r {{checkpoint}},job.persistence.enabled=false", "outlives the pods"),
        (f"{JOB},job.nodes=2,job.persistence.accessMode=ReadWriteOnce", "several nodes cannot share"),
        ("rules.disabled={GradlensDied}", "there is no alert GradlensDied"),
        ("rules.for.GradlensRunDied=5h60m", "must be under 6h"),
        ("rules.additionalRuleLabels.severity=page", "each alert sets severity itself"),
        ("alertmanagerConfig.enabled=true", "needs a secretName"),
        ("networkPolicy.enabled=true", "needs job.enabled"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    command = [tool("kubernetes", "helm"), "template", "a", CHART, "--set", values]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert cause in done.stderr


def test_the_charts_own_job_is_scraped_whatever_namespaces_are_listed():
    job = JOB + ",podMonitor.namespaces={ml}"
    [monitor] = render("--namespace", "own", "--set", job)["PodMonitor"]
    assert monitor["spec"]["namespaceSelector"] == {"matchNames": ["ml", "own"]}
