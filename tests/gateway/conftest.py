import contextlib
import http.client
import json
import uuid
from types import SimpleNamespace

import pytest

from kvmesh_cli.local import LocalCluster
from support.http_engine import HttpEngine
from support.waiting import until


class Site:
    """A gateway, a controller and two nodes. Each test has a model of its own."""

    def __init__(self, cluster):
        self.cluster, self.controller = cluster, cluster.controller()
        self.nodes = [
            cluster.node("--transport", "tcp", controllers=[self.controller], host_memory="64MiB", wait=False)
            for _ in range(2)
        ]
        self.gateway = cluster.gateway(controllers=[self.controller])
        for node in self.nodes:
            node.wait_ready()
        self.model, self.engines = "", []

    def start_engines(self, *roles, **options):
        for role, node in zip(roles, self.nodes, strict=False):
            self.engines.append(HttpEngine(node, f"{self.model}-{len(self.engines)}", self.model, role, **options))
        until(lambda: len(self.ranking()) == len(self.engines))
        # A model that it does not know makes the gateway list the engines. The first may share an older listing.
        assert [self.send("/v1/models/unknown", method="GET").status for _ in range(2)] == [404, 404]
        return self.engines

    def ranking(self, tokens=(), **options):
        with self.controller.admin() as admin:
            listed = any(one.status.model.name == self.model for one in admin.route("").engines)
            return admin.route(self.model, list(tokens), dry_run=True, **options).engines if listed else []

    def begin(self, path, body=None, headers=(), method="POST", gateway=None):
        connection = http.client.HTTPConnection((gateway or self.gateway).address, timeout=60)
        data = json.dumps({"model": self.model} | body) if isinstance(body, dict) else body
        connection.request(method, path, data, dict(headers))
        return connection

    def send(self, *args, **kwargs):
        with contextlib.closing(self.begin(*args, **kwargs)) as connection:
            response = connection.getresponse()
            return SimpleNamespace(status=response.status, headers=response.headers, data=response.read())

    def complete(self, prompt="hello", **fields):
        """A request that must be answered rightly. Returns its engine and its cached tokens."""
        response = self.send("/v1/completions", {"prompt": prompt, **fields})
        assert response.status == 200, response.data
        answer = json.loads(response.data)
        assert answer["choices"][0]["text"] == (prompt if isinstance(prompt, str) else bytes(prompt).decode())
        engine = next(one for one in self.engines if one.name == response.headers["X-KVMesh-Engine"])
        return engine, answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="package")
def shared_site():
    with LocalCluster() as cluster:
        site = Site(cluster)
        yield site
        assert site.gateway.stop() == 0
        assert "Traceback" not in site.gateway.log.read_text()


@pytest.fixture
def site(shared_site):
    shared_site.model, shared_site.engines = uuid.uuid4().hex, []
    yield shared_site
    for engine in shared_site.engines:
        engine.close()
