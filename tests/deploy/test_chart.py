"""The chart, under real helm and a real kube-apiserver."""

import base64
import re
import tomllib

import pytest
import yaml

from kvmesh_api import VERSION
from support.kubernetes import CHART, DEPLOY, Refused

EVERYTHING = {
    "gateway": {"enabled": True},
    "podMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "alerts": {"enabled": True},
    "node": {"disk": {"paths": ["/mnt/a", "/mnt/b: c"], "size": "1Ti"}, "tenantQuota": "1Gi"},
}
ACCELERATED = [f"--values={CHART}/values-{name}.yaml" for name in ("gpu", "rdma")]
WORKLOADS = "daemonsets,statefulsets,deployments"


def render(api, values=None, *flags, release="kvmesh"):
    text = api.helm("template", release, CHART, *flags, values=values)
    return {(found["kind"], found["metadata"]["name"]): found for found in yaml.safe_load_all(text) if found}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def certificates(api, namespace):
    secrets = api.get(namespace, "secrets")
    return {name: secret["data"] for name, secret in secrets.items() if secret["type"] == "kubernetes.io/tls"}


def admit(api, namespace, workload):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": pod_of(workload)}
    api.apply(pod, flags=["--namespace", namespace, "--dry-run=server"])


def enforce(api, namespace, profile):
    labels = {"pod-security.kubernetes.io/enforce": profile}
    api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})


@pytest.mark.parametrize(("values", "flags"), [({}, []), (EVERYTHING, ACCELERATED)])
def test_lint_passes(api, values, flags):
    assert "0 chart(s) failed" in api.helm("lint", "--strict", CHART, *flags, values=values)


def test_an_upgrade_keeps_certificates_and_restarts_no_pod(api):
    assert "Transport: TCP under mutual TLS" in api.install("upgrade")
    first, workloads = certificates(api, "upgrade"), api.get("upgrade", WORKLOADS)
    assert len(first) == 8

    api.install("upgrade", {"gateway": {"enabled": True}})
    assert certificates(api, "upgrade") == first

    api.install("upgrade", {"tls": {"generation": 2}})
    renewed = certificates(api, "upgrade")
    for name, data in first.items():
        assert (renewed[name] == data) == name.endswith("-ca")
        assert renewed[name].get("ca.crt") == data.get("ca.crt")
    assert {name: found["spec"] for name, found in api.get("upgrade", WORKLOADS).items()} == {
        name: found["spec"] for name, found in workloads.items()
    }

    notes = api.install("upgrade", EVERYTHING, *ACCELERATED)
    assert "Transport: UCX on ib0" in notes
    assert "does not guard a host-network fabric" in notes


def test_a_lost_ca_is_replaced_together_with_its_certificates(api):
    api.install("lost", release="a-release-whose-name-is-as-long-as-helm-allows-it-be")
    (ca,) = (name for name in certificates(api, "lost") if name.endswith("kvmesh-ca"))
    api.run("kubectl", "delete", "secret", ca, "--namespace=lost")
    api.install("lost", release="a-release-whose-name-is-as-long-as-helm-allows-it-be")
    after = certificates(api, "lost")
    assert after[ca.removesuffix("ca") + "node"]["ca.crt"] == after[ca]["tls.crt"]
    assert b"CERTIFICATE" in base64.b64decode(after[ca]["tls.crt"])


def test_existing_secrets_and_an_external_etcd_replace_the_bundled_ones(api):
    external = {"endpoints": ["a.example:2379", "b.example:2379"], "secret": "their-etcd"}
    api.install("external", {"tls": {"existingSecretPrefix": "ours"}, "etcd": {"external": external}})
    workloads = api.get("external", WORKLOADS)
    volumes = [volume for workload in workloads.values() for volume in pod_of(workload)["volumes"]]
    mounted = {volume["secret"]["secretName"] for volume in volumes if "secret" in volume}
    assert mounted == {"ours-node", "ours-controller", "their-etcd"}
    assert "--etcd=a.example:2379,b.example:2379" in pod_of(workloads["kvmesh-controller"])["containers"][0]["args"]
    assert not certificates(api, "external")


def test_engines_pass_the_baseline_profile_and_all_but_nodes_the_restricted_one(api):
    enforce(api, "engines", "baseline")
    enforce(api, "strict", "restricted")
    api.install("profiles", {**EVERYTHING, "engines": {"namespaces": ["engines"]}})
    example, workloads = yaml.safe_load((DEPLOY / "examples/vllm.yaml").read_text()), api.get("profiles", WORKLOADS)
    api.apply(example, flags=["--namespace=engines"])
    admit(api, "engines", example)

    node = workloads.pop("kvmesh-node")
    claim = api.get("engines", "pvc")[pod_of(example)["volumes"][0]["persistentVolumeClaim"]["claimName"]]
    volume = api.get("engines", "pv")[claim["spec"]["volumeName"]]
    assert volume["spec"]["hostPath"] == pod_of(node)["volumes"][0]["hostPath"]
    (group,) = pod_of(example)["securityContext"]["supplementalGroups"]
    assert f"--socket-group={group}" in pod_of(node)["containers"][0]["args"]

    for workload in workloads.values():
        admit(api, "strict", workload)
    with pytest.raises(Refused, match="hostPath"):
        admit(api, "engines", node)


def test_a_node_needs_nothing_from_its_host_but_directories(api):
    enforce(api, "strict", "restricted")
    node = render(api, {"node": {"prepareHost": False}})["DaemonSet", "kvmesh-node"]
    pod_of(node)["volumes"][0] = {"name": "socket", "emptyDir": {}}
    admit(api, "strict", node)
    assert not re.search(
        "privileged|hostIPC|hostPID", yaml.safe_dump_all(render(api, EVERYTHING, *ACCELERATED).values())
    )


@pytest.mark.parametrize(("host_memory", "total"), [("512Mi", "2560Mi"), ("1.5Gi", "3584Mi"), ("2Ti", "2099200Mi")])
def test_the_memory_request_covers_the_arena(api, host_memory, total):
    node = render(api, {"node": {"hostMemory": host_memory}})["DaemonSet", "kvmesh-node"]
    resources = pod_of(node)["containers"][0]["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"] == total


def test_network_policies_name_real_ports_and_an_empty_list_admits_nobody(api):
    objects = render(api, {**EVERYTHING, "networkPolicy": {"metricsFrom": [], "gatewayFrom": []}})
    workloads = {name: found for (_, name), found in objects.items() if "template" in found.get("spec", {})}
    assert len(workloads) == 4
    for name, workload in workloads.items():
        policy = objects["NetworkPolicy", name]["spec"]
        assert policy["podSelector"] == workload["spec"]["selector"]
        ports = {port["name"] for port in pod_of(workload)["containers"][0]["ports"]} - {"metrics", "http"}
        for rule in policy["ingress"] or ():
            assert rule["from"]
            assert {port["port"] for port in rule.get("ports", ())} <= ports


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"node": {"hostMemroy": "1Gi"}}, "hostMemroy"),
        ({"node": {"hostMemory": "8"}}, "hostMemory"),
        ({"node": {"socketDirectory": "/run"}}, "socketDirectory"),
        ({"node": {"transport": "ucx"}}, "needs node.fabric"),
        ({"node": {"disk": {"size": "1Ti"}}}, "go together"),
        ({"node": {"resources": {"limits": {"memory": "1Gi"}}}}, "node.memoryOverhead"),
        ({"etcd": {"external": {"endpoints": ["a:1"]}}}, "etcd.external.secret"),
    ],
)
def test_mistakes_in_values_are_named(api, values, message):
    with pytest.raises(Refused, match=message):
        render(api, values)


def test_the_image_copies_every_package_and_matches_the_chart():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    dockerfile, copied = (DEPLOY / "Dockerfile").read_text(), (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        assert f"!{package.partition('/')[0]}" in copied
    extras = re.search("ARG EXTRAS=(.*)", dockerfile)[1].split(",")
    assert set(extras) <= project["project"]["optional-dependencies"].keys()
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == VERSION
    assert "\nUSER 10001:10001\n" in dockerfile
