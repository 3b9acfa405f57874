"""Runs a release's pods as local processes, with their own commands, variables, volumes and DNS names.

Each pod has a loopback address, and each container a mount namespace in which it seems to be the pod's user.
Programs come from PATH and not from an image.
"""

import base64
import random
import re
import shlex
import subprocess
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from kvmesh_cli.local import Process
from support.waiting import until

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def http_get(url):
    """The body, or None if the answer is not a success."""
    try:
        with _direct.open(url, timeout=10) as response:
            return response.read().decode()
    except OSError:
        return None


@dataclass
class Pod:
    name: str
    machine: str
    ip: str
    labels: dict
    spec: dict
    process: Process = None

    @property
    def container(self):
        return self.spec["containers"][0]

    def address(self, port_name):
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        return f"{self.ip}:{ports[port_name]}" if port_name in ports else None

    def passes(self, probe):
        assert self.process.returncode is None, self.process.output()
        request = self.container[probe]["httpGet"]
        return http_get(f"http://{self.address(request['port'])}{request['path']}") is not None


class Kubelet:
    def __init__(self, api, cluster, namespace, machines):
        self._api, self._cluster, self._namespace = api, cluster, namespace
        self._network = f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(256)}"
        self.pods = {}
        for name, workload in api.get(namespace, "daemonsets,statefulsets,deployments").items():
            template = workload["spec"]["template"]
            for at in range(workload["spec"].get("replicas", len(machines))):
                ip, machine = f"{self._network}.{len(self.pods) + 2}", machines[at % len(machines)]
                labels = template["metadata"]["labels"]
                spec = {**template["spec"], "subdomain": workload["spec"].get("serviceName")}
                self.pods[f"{name}-{at}"] = Pod(f"{name}-{at}", machine, ip, labels, spec)
        self._write_dns()
        self.mount_secrets()

    def start(self):
        for pod in self.pods.values():
            for container in pod.spec.get("initContainers", ()):
                self.exec(pod, *container["command"], container=container)
            env = self._env(pod, pod.container)
            words = [*pod.container.get("command", ["kvmesh"]), *pod.container["args"]]
            command = [re.sub(r"\$\((\w+)\)", lambda match, env=env: env[match[1]], word) for word in words]
            prefix = self._enter(pod, pod.container)
            pod.process = self._cluster.run(pod.name, command, "", env=env, prefix=prefix, wait=False)
        for pod in self.pods.values():
            until(lambda pod=pod: pod.passes("readinessProbe") and pod.passes("livenessProbe"), 90)

    def exec(self, pod, *command, container=None):
        container = container or pod.container
        variables = [f"{name}={value}" for name, value in self._env(pod, container).items()]
        words = [*self._enter(pod, container), "env", *variables, *command]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout

    def mount_secrets(self):
        for name, secret in self._api.get(self._namespace, "secrets").items():
            for key, value in secret["data"].items():
                (self._directory("secrets", name) / key).write_bytes(base64.b64decode(value))

    def secret(self, name):
        return self._directory("secrets", name)

    def volume(self, pod, name) -> Path:
        (volume,) = (volume for volume in pod.spec["volumes"] if volume["name"] == name)
        if "secret" in volume:
            return self.secret(volume["secret"]["secretName"])
        if "hostPath" in volume:
            return self._directory(pod.machine, volume["hostPath"]["path"].lstrip("/"))
        return self._directory(pod.name, name)

    def _directory(self, *parts):
        path = self._cluster.directory.joinpath(*parts)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _env(self, pod, container):
        fields = {"status.podIP": pod.ip, "spec.nodeName": pod.machine}
        return {
            variable["name"]: variable.get("value") or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            for variable in container.get("env", ())
        }

    def _enter(self, pod, container):
        steps = [
            ["mount", "--bind", self._directory("etc") / name, f"/etc/{name}"] for name in ("hosts", "resolv.conf")
        ]
        steps += [["mount", "-t", "tmpfs", "tmpfs", path] for path in ("/run", "/mnt")]
        for mount in container["volumeMounts"]:
            if (path := mount["mountPath"]) != "/tmp":  # the test's own files are there
                mode = "ro" if mount.get("readOnly") else "rw"
                steps += [["mkdir", path], ["mount", "--bind", "-o", mode, self.volume(pod, mount["name"]), path]]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{script} && exec "$@"', "-", *_as_user(pod)]

    def _write_dns(self):
        lines = ["127.0.0.1 localhost"]
        for name, service in self._api.get(self._namespace, "services").items():
            for pod in self.pods.values():
                if service["spec"]["selector"].items() <= pod.labels.items():
                    assert all(
                        pod.address(port["targetPort"]).endswith(f":{port['port']}")
                        for port in service["spec"]["ports"]
                    )
                    host = f"{pod.name}.{name}" if pod.spec["subdomain"] == name else name
                    lines.append(f"{pod.ip} {host}.{self._namespace}.svc")
        (self._directory("etc") / "hosts").write_text("\n".join(lines) + "\n")
        # An address of ours at which nothing listens, so that no query leaves the machine.
        (self._directory("etc") / "resolv.conf").write_text(f"nameserver {self._network}.1\n")


def _as_user(pod):
    context = pod.spec["securityContext"]
    return ["unshare", f"--map-user={context['runAsUser']}", f"--map-group={context['runAsGroup']}"]
