"""The chart and the examples, against a real API server and Job controller."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from kubeflow_trainer_api import models

from tests.deploy.cluster import POD_ADDRESS, Cluster
from tests.deploy.test_chart import CHART, EVERYTHING, JOB, command_of
from tests.support.tools import ROOT, tool, wait_for

KINDS = "jobs,pods,services,configmaps,networkpolicies,podmonitors,prometheusrules,alertmanagerconfigs"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as started:
        for name in ("training", "lifecycle"):
            labels = {"pod-security.kubernetes.io/enforce": "restricted"}
            started.apply(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
            )
        selector = {"matchLabels": {"release": "our-stack"}}
        spec = {"podMonitorSelector": selector, "ruleSelector": selector}
        started.apply(operator_object("Prometheus", spec))
        yield started


def operator_object(kind, spec):
    return {"apiVersion": "monitoring.coreos.com/v1", "kind": kind, "metadata": {"name": "a"}, "spec": spec}


def as_pod(template):
    return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {"name": "a", **template["metadata"]}}


def test_the_cluster_refuses_planted_faults(cluster):
    with pytest.raises(AssertionError, match="podMetricEndpoints"):
        cluster.apply(operator_object("PodMonitor", {"selector": {}, "podMetricEndpoints": []}))
    with pytest.raises(AssertionError, match="5sec"):
        cluster.apply(
            operator_object("PodMonitor", {"selector": {}, "podMetricsEndpoints": [{"interval": "5sec"}]})
        )
    pod = as_pod({"metadata": {}, "spec": {"containers": [{"name": "a", "image": "a"}]}})
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        cluster.apply(pod, flags=["--namespace=training"])


def test_install_upgrade_and_uninstall(cluster):
    def helm(*arguments):
        return cluster.helm(*arguments, "--namespace", "lifecycle")

    def pods():
        return {pod["metadata"]["uid"]: pod for pod in cluster.get("pods", "lifecycle")}

    notes = helm("install", "a", CHART)
    for one in cluster.get("podmonitors,prometheusrules", "lifecycle"):
        assert one["metadata"]["labels"]["release"] == "our-stack"
    snippet = yaml.safe_load(re.search(r"^metadata:.*?\n\n", notes, re.M | re.S)[0])
    check_template(cluster, snippet, cluster.get("podmonitors", "lifecycle")[0])

    values = (*EVERYTHING, "--set", "job.nodes=3")
    rendered = yaml.safe_load_all(helm("template", "strict", CHART, *values))
    cluster.apply(*rendered, flags=["--dry-run=server"])
    helm("upgrade", "a", CHART, *values)
    wait_for(lambda: len(pods()) == 3, what="pods that pass the restricted level")
    first = pods()
    names = {f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}" for pod in first.values()}
    for pod in first.values():
        assert f"--master-addr={min(names)}" in pod["spec"]["containers"][0]["command"]

    helm("upgrade", "a", CHART, *values, "--set", "rules.for.GradlensRunDied=20m,job.backoffLimit=9")
    assert pods().keys() == first.keys()
    helm("upgrade", "a", CHART, *values, "--set", "job.image=newer")
    wait_for(lambda: [pod["spec"]["containers"][0]["image"] for pod in pods().values()] == ["newer"] * 3)

    helm("uninstall", "a")
    wait_for(lambda: not cluster.get(KINDS, "lifecycle"), what="all to be gone")
    assert len(cluster.get("persistentvolumeclaims", "lifecycle")) == 1


def test_a_claim_keeps_its_mode_and_one_that_cannot_be_shared_is_refused(cluster):
    def helm(action, release, values):
        return cluster.helm(action, release, CHART, "--set", f"{JOB},{values}", "--namespace", "claims")

    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "claims"}})
    assert "offers ReadWriteMany" in helm("install", "shrinks", "job.nodes=2")
    helm("upgrade", "shrinks", "job.nodes=1")
    helm("install", "grows", "job.nodes=1")
    with pytest.raises(AssertionError, match="The claim gradlens-grows is ReadWriteOnce"):
        helm("upgrade", "grows", "job.nodes=2")
    modes = {one["metadata"]["name"]: one["spec"]["accessModes"] for one in cluster.get("pvc", "claims")}
    assert modes == {"gradlens-shrinks": ["ReadWriteMany"], "gradlens-grows": ["ReadWriteOnce"]}


@pytest.mark.parametrize("monitor", ["podMonitor", "serviceMonitor"])
def test_a_platform_teams_values_pass_the_api_server(cluster, tmp_path, monitor):
    scraping = {
        "podTargetLabels": ["team"],
        "sampleLimit": 5000,
        "scheme": "https",
        "tlsConfig": {"serverName": "t"},
    }
    scraping["relabelings"] = [{"targetLabel": "site", "replacement": "north"}]
    pod = {"serviceAccountName": "trainer", "priorityClassName": "low", "runtimeClassName": "nvidia"}
    values = {"podMonitor": {"enabled": False}} | {monitor: {"enabled": True, **scraping}, "job": pod}
    values |= {"fullnameOverride": "ml", "dashboards": {"namespace": "training"}}
    values["rules"] = {"additionalRuleLabels": {"route": "ml"}}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    text = cluster.helm("template", "a", CHART, *EVERYTHING, "--values", tmp_path / "values.yaml")
    cluster.apply(*(objects := list(yaml.safe_load_all(text))), flags=["--dry-run=server"])
    assert {one["metadata"]["labels"]["owner"] for one in objects} == {"platform"}
    by_kind = {one["kind"].lower(): one for one in objects}
    spec, template = by_kind[monitor.lower()]["spec"], by_kind["job"]["spec"]["template"]
    assert scraping.items() <= (spec | (spec.get("endpoints") or spec["podMetricsEndpoints"])[0]).items()
    scraped = (template if monitor == "podMonitor" else by_kind["service"])["metadata"]["labels"]
    assert spec["selector"]["matchLabels"].items() <= scraped.items()
    assert (pod.items() <= template["spec"].items(), template["metadata"]["labels"]["team"]) == (
        True,
        "speech",
    )
    assert by_kind["prometheusrule"]["spec"]["groups"][0]["rules"][0]["labels"] == {
        "route": "ml",
        "severity": "critical",
    }
    assert (by_kind["configmap"]["metadata"]["namespace"], by_kind["service"]["metadata"]["name"]) == (
        "training",
        "ml",
    )
    assert not cluster.helm("template", "a", CHART, *EVERYTHING, "--set", "enabled=false").strip()


def test_prometheus_discovers_the_jobs_pod_and_scrapes_each_rank_with_the_token(cluster, tmp_path):
    cluster.helm("install", "live", CHART, *EVERYTHING, "--namespace", "training")
    [pod] = wait_for(lambda: cluster.get("pods", "training"))
    [monitor], [rules] = cluster.get("podmonitors", "training"), cluster.get("prometheusrules", "training")
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules["spec"]))
    config = {
        "rule_files": ["rules.yml"],
        "scrape_configs": list(scrape_jobs(monitor, cluster.kubeconfig, "sesame")),
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    cluster.start("prometheus", [tool("prometheus-3", "prometheus"), *flags])

    def query(expression):
        with contextlib.suppress(AssertionError):
            command = ("query", "instant", "--format=json", "http://127.0.0.1:9090", expression)
            return [
                one["metric"] for one in json.loads(cluster.run(tool("prometheus-3", "promtool"), *command))
            ]

    with playing_kubelet(cluster, pod, tmp_path, "sesame"):
        wait_for(lambda: len(query("gradlens_step > 0") or ()) == 2, 120, "both ranks")
        found = {
            (one["run"], one["rank"], one["namespace"], one["instance"]) for one in query("gradlens_step")
        }
        assert found == {("live", str(rank), "training", f"{POD_ADDRESS}:{19640 + rank}") for rank in (0, 1)}
        assert len(query("up")) == 2
        without_token = (
            f"import http.client as h; c = h.HTTPConnection('{POD_ADDRESS}', 19640); c.request('GET', '/')"
        )
        assert cluster.run(sys.executable, "-c", f"{without_token}; print(c.getresponse().status)") == "401\n"


def scrape_jobs(monitor, kubeconfig, token):
    """Stands in for the operator: a job for each endpoint of a PodMonitor."""
    spec, meta = monitor["spec"], "__meta_kubernetes_"
    selected = {
        "pod_label_" + re.sub(r"\W", "_", name): value
        for name, value in spec["selector"]["matchLabels"].items()
    }
    where = {"names": spec["namespaceSelector"]["matchNames"]}
    for endpoint in spec["podMetricsEndpoints"]:
        assert endpoint["authorization"]["credentials"] == {"name": "gradlens-token", "key": "token"}
        kept = selected | {"pod_container_port_name": endpoint["port"]}
        yield {
            "job_name": endpoint["port"],
            "scrape_interval": endpoint["interval"],
            "authorization": {"credentials": token},
            "kubernetes_sd_configs": [
                {"role": "pod", "kubeconfig_file": str(kubeconfig), "namespaces": where}
            ],
            "relabel_configs": [
                *(
                    {"action": "keep", "source_labels": [meta + name], "regex": value}
                    for name, value in kept.items()
                ),
                {"source_labels": [meta + "namespace"], "target_label": "namespace"},
            ],
        }


@contextlib.contextmanager
def playing_kubelet(cluster, pod, root, token):
    """Runs the pod's own command and environment, with its mounts under `root` and its address for its name."""
    [container] = pod["spec"]["containers"]
    variables = {"JOB_COMPLETION_INDEX": "0"} | {
        one["name"]: one["value"] for one in container["env"] if "value" in one
    }
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for path in mounts.values():
        Path(f"{root}{path}").mkdir(parents=True)
    [secret] = [volume for volume in pod["spec"]["volumes"] if "secret" in volume]
    Path(f"{root}{mounts[secret['name']]}", secret["secret"]["items"][0]["path"]).write_text(token)
    variables = {
        name: f"{root}{value}" if value.startswith("/") else value for name, value in variables.items()
    }
    own_name = f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}"
    program, *arguments = (word.replace(own_name, POD_ADDRESS) for word in command_of(container, variables))
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    status = {"status": {"phase": "Running", "podIP": POD_ADDRESS, "podIPs": [{"ip": POD_ADDRESS}]}}
    patch = ("--subresource=status", "--type=merge", "--patch", json.dumps(status))
    cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--namespace=training", *patch)
    launcher = cluster.start("pod", [program, *arguments], environment=variables)
    try:
        yield
    finally:
        for worker in psutil.Process(launcher.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()


def check_template(cluster, template, monitor):
    """A valid pod that the PodMonitor selects, and that listens where Prometheus can reach it."""
    [container] = template["spec"]["containers"]
    container.setdefault("image", "any")
    cluster.apply(as_pod(template), flags=["--dry-run=server"])
    assert monitor["spec"]["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    scraped = [endpoint["port"] for endpoint in monitor["spec"]["podMetricsEndpoints"]]
    assert container["ports"] == [{"name": scraped[rank], "containerPort": 19640 + rank} for rank in (0, 1)]
    assert {"name": "GRADLENS_HOST", "value": "0.0.0.0"} in container["env"]


def test_the_kubeflow_examples_are_valid_and_would_be_scraped(cluster):
    monitor = yaml.safe_load(cluster.helm("template", "a", CHART, "--show-only", "templates/podmonitor.yaml"))
    runtime, job = yaml.safe_load_all((ROOT / "deploy/kubeflow/trainjob.yaml").read_text())
    # The makers' models drop the keys that they do not know.
    known = json.dumps(models.TrainerV1alpha1TrainingRuntime.from_dict(runtime).to_dict())
    assert json.loads(known.replace(', "protocol": "TCP"', "")) == runtime  # a default that they add
    assert models.TrainerV1alpha1TrainJob.from_dict(job).to_dict() == job
    [node] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    replicas = yaml.safe_load((ROOT / "deploy/kubeflow/pytorchjob.yaml").read_text())["spec"][
        "pytorchReplicaSpecs"
    ]
    for owner in (node["template"]["spec"], *replicas.values()):
        check_template(cluster, owner["template"], monitor)
        [container] = (pod := owner["template"]["spec"])["containers"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert mounts["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
        variables = {one["name"]: one.get("value") for one in container["env"]}
        assert 30 < int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) < pod["terminationGracePeriodSeconds"]
