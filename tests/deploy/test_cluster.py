"""A release's own containers, started as local processes, put under load and watched by a real Prometheus."""

import json
import re
import shutil
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import yaml

import kvmesh
from kvmesh_cli.local import LocalCluster
from support.kubelet import Kubelet, http_get
from support.kubernetes import CHART, DEPLOY
from support.waiting import until

NAMESPACE, JOB, MACHINES = "live", "live/kvmesh", ["machine-a", "machine-b"]
VALUES = {
    "listenAddress": "$(POD_IP)",
    "node": {"hostMemory": "64Mi", "tenantQuota": "48Mi", "disk": {"paths": ["/mnt/a", "/mnt/b"], "size": "256Mi"}},
    "gateway": {"enabled": True, "replicas": 1},
    "podMonitor": {"enabled": True, "interval": "1s"},
    "alerts": {"enabled": True},
}
SELECTOR = re.compile(r"\w+\{[^}]*\}")


class Engine(BaseHTTPRequestHandler):
    """Answers the gateway as an engine would."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"tokens": [1, 2, 3], "choices": [{"text": "hello"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *args):
        pass


class Prometheus:
    """Configured from the release's PodMonitor and PrometheusRule, as the operator would."""

    def __init__(self, api, cluster, pods):
        (monitor,), (rules,) = (api.get(NAMESPACE, kind).values() for kind in ("podmonitors", "prometheusrules"))
        (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
        targets = [
            {"targets": [pod.address(endpoint["port"])], "labels": discovered_labels(pod)}
            for pod in pods
            if monitor["spec"]["selector"]["matchLabels"].items() <= pod.labels.items()
            and pod.address(endpoint["port"])
        ]
        relabelings = [
            {key.replace("Label", "_label"): value for key, value in rule.items()} for rule in endpoint["relabelings"]
        ]
        config = {
            "global": {"scrape_interval": endpoint["interval"], "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "pods", "static_configs": targets, "relabel_configs": relabelings}],
        }
        directory, self.address = cluster.directory, cluster.free_address()
        (directory / "rules.yaml").write_text(yaml.safe_dump(rules["spec"]))
        (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
        flags = [f"--config.file={directory}/prometheus.yaml", f"--storage.tsdb.path={directory}/tsdb"]
        cluster.run("prometheus", ["prometheus", *flags, f"--web.listen-address={self.address}"], "Server is ready")

    def ask(self, path, **parameters):
        body = http_get(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        assert body, f"Prometheus refused {parameters}"
        return json.loads(body)["data"]

    def query(self, text):
        return self.ask("query", query=text)["result"]

    def alerts(self):
        return {alert["labels"]["alertname"] for alert in self.ask("alerts")["alerts"]}


def discovered_labels(pod):
    fields = {"name": pod.name, "node_name": pod.machine, "container_name": pod.container["name"]}
    return {f"__meta_kubernetes_pod_{field}": value for field, value in fields.items()}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def kubelet(api, cluster):
    api.install(NAMESPACE, VALUES)
    kubelet = Kubelet(api, cluster, NAMESPACE, MACHINES)
    kubelet.start()
    return kubelet


@pytest.fixture(scope="module")
def prometheus(api, cluster, kubelet):
    prometheus = Prometheus(api, cluster, kubelet.pods.values())
    until(lambda: len(prometheus.query(f'up{{job="{JOB}"}} == 1')) == 5, 60)
    return prometheus


def socket_of(kubelet, at):
    return kubelet.volume(kubelet.pods[f"kvmesh-node-{at}"], "socket") / "node.sock"


@pytest.fixture
def share_a_prompt(kubelet):
    """A function that stores a new prompt on one machine, loads it on the other, and asks the gateway about it."""
    engine = ThreadingHTTPServer(("127.0.0.1", 0), Engine)
    threading.Thread(target=engine.serve_forever, daemon=True).start()
    rng, url = np.random.default_rng(), f"http://127.0.0.1:{engine.server_port}"
    pages = [np.zeros((64, 16, 256), np.uint8) for _ in MACHINES]
    with engine, kvmesh.connect(socket_of(kubelet, 0)) as first, kvmesh.connect(socket_of(kubelet, 1)) as second:
        source, target = (
            client.register([tensor], model="m", weights="w", block_tokens=16, engine=kvmesh.Engine(machine, url=url))
            for client, tensor, machine in zip((first, second), pages, MACHINES, strict=True)
        )

        def load(tokens):
            with target.lookup(tokens) as hit:
                return target.retrieve(hit, range(64)).result() == len(tokens)

        def share():
            tokens, pages[0][:] = rng.integers(50_000, size=1024).tolist(), rng.integers(256, size=pages[0].shape)
            assert source.store(tokens, range(64)).result() == 1024
            until(lambda: load(tokens), 60)
            assert np.array_equal(*pages)
            address = kubelet.pods["kvmesh-gateway-0"].address("http")
            body = json.dumps({"model": "m", "prompt": tokens}).encode()
            request = urllib.request.Request(f"http://{address}/v1/completions", body)
            request.add_header("Content-Type", "application/json")
            assert "hello" in until(lambda: http_get(request))

        yield share
        engine.shutdown()


def test_the_command_in_the_install_notes_shows_every_node(kubelet):
    def nodes():
        status = json.loads(kubelet.exec(kubelet.pods["kvmesh-controller-0"], "kvmesh", "status", "--json"))
        return sorted(node["name"] for node in status["nodes"] if not node.get("error"))

    until(lambda: nodes() == MACHINES)


def test_a_cluster_without_engines_raises_an_alert(prometheus):
    until(lambda: "KVMeshNoEngines" in prometheus.alerts())


def test_every_panel_and_alert_finds_its_series_under_load(api, prometheus, share_a_prompt):
    def expand(query):
        return query.replace("$job", JOB).replace("$instance", MACHINES[1]).replace("$__rate_interval", "1m")

    (shipped,) = (found["data"] for name, found in api.get(NAMESPACE, "configmaps").items() if "dashboards" in name)
    boards = [json.loads(text) for text in shipped.values()]
    panels = [panel for board in boards for panel in board["panels"]]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    variables = [
        variable for board in boards for variable in board["templating"]["list"] if variable["type"] == "query"
    ]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1] for variable in variables]
    (rules,) = (group["rules"] for group in prometheus.ask("rules")["groups"])
    # An alert's whole query is empty while all is well.
    queries += [selector for rule in rules for selector in SELECTOR.findall(rule["query"])]
    assert len(boards) == 2
    assert {rule["health"] for rule in rules} == {"ok"}

    empty = set(map(expand, queries))
    for _ in range(20):
        share_a_prompt()
        scraped = prometheus.query("min(timestamp(up))")[0]["value"][1]
        until(lambda scraped=scraped: prometheus.query(f"min(timestamp(up)) > {scraped}"))
        if not (empty := {query for query in empty if not prometheus.query(query)}):
            break
    assert not empty
    until(lambda: not prometheus.alerts() - {"KVMeshLookupsSlow"})  # that one depends on this machine's load


def test_the_docs_list_exactly_the_metrics_and_alerts_that_exist(kubelet):
    pages = [
        http_get(f"http://{address}/metrics") for pod in kubelet.pods.values() if (address := pod.address("metrics"))
    ]
    docs = (DEPLOY.parent / "docs/metrics.md").read_text()
    served = set(re.findall(r"^# TYPE (kvmesh_\w+) (\w+)", "".join(pages), re.M))
    assert set(re.findall(r"^\| `(kvmesh_\w+)[^|]*\| (\w+) \|", docs, re.M)) == served
    assert set(re.findall(r"KVMesh\w+", docs)) == set(re.findall(r"KVMesh\w+", (CHART / "alerts.yaml").read_text()))


def test_the_committed_dashboards_are_current(tmp_path):
    subprocess.run([sys.executable, DEPLOY / "grafana/dashboards.py", tmp_path], check=True)
    for path in (CHART / "dashboards").iterdir():
        assert path.read_text() == (tmp_path / path.name).read_text(), "run `make dashboards`"


def test_the_cluster_outlives_new_certificates_and_an_emptied_etcd(api, kubelet, prometheus, share_a_prompt):
    api.install(NAMESPACE, {**VALUES, "tls": {"generation": 2}})
    kubelet.mount_secrets()
    etcd = kubelet.pods["kvmesh-etcd-0"]
    etcd.process.kill()
    until(lambda: "KVMeshEtcdAway" in prometheus.alerts(), 60)
    shutil.rmtree(kubelet.volume(etcd, "data") / "data")
    etcd.process.start()
    share_a_prompt()
    for at in range(2):
        address = kubelet.pods[f"kvmesh-controller-{at}"].address("grpc")
        with kvmesh.Admin(controller=address, tls=kubelet.secret("kvmesh-admin")) as admin:
            until(lambda admin=admin: admin.status().controller.nodes == 2)
