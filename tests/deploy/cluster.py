"""A real Kubernetes control plane, in a network namespace of its own that has no way out. No pod ever runs."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

import yaml
from cloudcoil.models.prometheus_operator import v1, v1alpha1

from tests.support.tools import missing, output_of, running, tool, wait_for

POD_ADDRESS = "192.0.2.10"  # reserved for examples, and given to the namespace's own interface
OPERATOR_KINDS = {
    "podmonitors": v1.PodMonitor,
    "servicemonitors": v1.ServiceMonitor,
    "prometheusrules": v1.PrometheusRule,
    "prometheuses": v1.Prometheus,
    "alertmanagers": v1.Alertmanager,
    "alertmanagerconfigs": v1alpha1.AlertmanagerConfig,
}


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self._environment = os.environ | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(directory)}
        with contextlib.ExitStack() as started:
            self._started = started
            self._make_network()
            self._start_control_plane()
            self._started = started.pop_all()

    def run(self, *command, **options):
        return output_of(*self.inside, *command, env=self._environment, **options)

    def succeeds(self, *command):
        with contextlib.suppress(AssertionError):
            self.run(*command)
            return True

    def kubectl(self, *arguments, **options):
        return self.run(tool("kubernetes", "kubectl"), *arguments, **options)

    def helm(self, *arguments):
        return self.run(tool("kubernetes", "helm"), *arguments)

    def apply(self, *objects, flags=()):
        text = yaml.safe_dump_all(objects)
        return self.kubectl("apply", "--server-side", "--validate=strict", *flags, "-f", "-", input=text)

    def get(self, kinds, namespace):
        return json.loads(self.kubectl("get", kinds, "--namespace", namespace, "--output", "json"))["items"]

    def start(self, name, command, ready=lambda: True, environment=None):
        log = self.directory / f"{name}.log"
        environment = self._environment | (environment or {})
        return self._started.enter_context(running([*self.inside, *command], log, ready, env=environment))

    def close(self):
        self._started.close()

    def _make_network(self):
        isolated = ["unshare", "--user", "--map-root-user", "--net"]
        ip = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
        if not (ip and shutil.which("unshare")) or subprocess.run([*isolated, "true"]).returncode:
            missing("this needs iproute2, and the right to make a network namespace")
        log = self.directory / "namespace.log"
        script = (
            f"{ip} link set lo up && {ip} address add {POD_ADDRESS}/32 dev lo && echo ready && exec sleep 900"
        )
        holder = self._started.enter_context(
            running([*isolated, "sh", "-c", script], log, lambda: "ready" in log.read_text())
        )
        self.inside = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

    def _start_control_plane(self):
        token, key, server = secrets.token_hex(16), self.directory / "accounts.key", "https://127.0.0.1:6443"
        output_of("openssl", "genrsa", "-out", key, "2048")
        (self.directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        trust = str(self.directory / "certificates/apiserver.crt")
        config = {
            "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": trust}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self.kubeconfig.chmod(0o600)
        self.start("etcd", [tool("kubernetes", "etcd")])
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "cert-dir": "certificates",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-account-issuer": server,
            "service-cluster-ip-range": "198.51.100.0/24",
            "disable-admission-plugins": "ServiceAccount",
        }
        command = [
            tool("kubernetes", "kube-apiserver"),
            *(f"--{name}={value}" for name, value in flags.items()),
        ]
        self.start(
            "apiserver",
            command,
            lambda: self.succeeds(tool("kubernetes", "kubectl"), "get", "--raw", "/readyz"),
        )
        self.apply(*(definition(plural, model) for plural, model in OPERATOR_KINDS.items()))
        # It fails, and does not wait, on a definition that has no status yet.
        established = (
            tool("kubernetes", "kubectl"),
            "wait",
            "--for",
            "condition=established",
            "crd",
            "--all",
        )
        wait_for(lambda: self.succeeds(*established), 60, "the definitions")
        controllers = "--controllers=job-controller,garbage-collector-controller"
        flags = [f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false", controllers]
        self.start("controllers", [tool("kubernetes", "kube-controller-manager"), *flags])


def definition(plural, model):
    """The operator's CRD, made again from models that were generated from it."""
    schema = model.model_json_schema()

    def structural(node):
        if "$ref" in node:
            return structural(schema["$defs"][node["$ref"].rpartition("/")[2]])
        if choices := [one for one in node.get("anyOf", []) if one.get("type") != "null"]:
            return structural(choices[0]) if len(choices) == 1 else {"x-kubernetes-int-or-string": True}
        kept = ("type", "required", "enum", "pattern", "minLength", "minimum", "maximum")
        result = {key: node[key] for key in kept if key in node}
        if "properties" in node:
            result["properties"] = {name: structural(one) for name, one in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                result[key] = structural(node[key])
        return result or {"x-kubernetes-preserve-unknown-fields": True}

    group, version = schema["properties"]["apiVersion"]["default"].split("/")
    root = {"type": "object", "properties": {"spec": structural(schema["properties"]["spec"])}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": model.__name__},
            "versions": [
                {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": root}}
            ],
        },
    }
