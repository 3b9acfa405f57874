"""A real kube-apiserver on loopback, and helm and kubectl to talk to it. Nothing here runs a pod."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import yaml

from kvmesh_cli.authority import Authority
from support.waiting import until

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/kvmesh"


class Refused(Exception):
    pass


class ApiServer:
    def __init__(self, cluster):
        directory, address, token = cluster.directory, cluster.free_address(), secrets.token_hex()
        tls = directory / "tls"
        Authority(directory / "ca").issue(tls, ["127.0.0.1"], days=1)
        (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
        flags = {
            "etcd-servers": f"http://{cluster.etcd()[0].address}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": address.partition(":")[2],
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "tls-cert-file": tls / "tls.crt",
            "tls-private-key-file": tls / "tls.key",
            "token-auth-file": directory / "tokens",
            "service-account-issuer": "kvmesh-test",
            "service-account-key-file": tls / "tls.crt",
            "service-account-signing-key-file": tls / "tls.key",
            # Both wait for a controller manager.
            "disable-admission-plugins": "ServiceAccount,StorageObjectInUseProtection",
            "shutdown-watch-termination-grace-period": "1s",
        }
        command = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
        cluster.run("kube-apiserver", command, "Serving securely")
        server = {"server": f"https://{address}", "certificate-authority": str(tls / "ca.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (directory / "kubeconfig").write_text(json.dumps(config))
        # Nothing of the user's own, so that no command can reach another cluster.
        self._env = {"PATH": os.environ["PATH"], "HOME": str(directory), "KUBECONFIG": str(directory / "kubeconfig")}
        until(self._is_ready, 90)
        self.apply(*map(_operator_kind, ("PodMonitor", "PrometheusRule")))
        self.run("kubectl", "wait", "--for=condition=established", "crd", "--all")

    def run(self, *command, stdin=""):
        done = subprocess.run(command, input=stdin, env=self._env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Refused(done.stderr + done.stdout)
        return done.stdout

    def helm(self, *words, values=None):
        return self.run("helm", *words, "--values=-", stdin=json.dumps(values or {}))

    def install(self, namespace, values=None, *flags, release="kvmesh"):
        """Install or upgrade, and return the notes."""
        where = ["--namespace", namespace, "--create-namespace"]
        return self.helm("upgrade", "--install", release, CHART, *where, *flags, values=values)

    def apply(self, *objects, flags=()):
        return self.run("kubectl", "apply", "--filename=-", *flags, stdin=yaml.safe_dump_all(objects))

    def get(self, namespace, kinds):
        found = json.loads(self.run("kubectl", "get", kinds, "--namespace", namespace, "--output=json"))
        return {item["metadata"]["name"]: item for item in found["items"]}

    def _is_ready(self):
        try:
            return self.run("kubectl", "get", "--raw=/readyz")
        except Refused:
            return False


def _operator_kind(kind):
    """A stand-in for one of the Prometheus Operator's definitions, which checks no field."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
