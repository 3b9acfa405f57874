"""Real vLLM, in the environment that scripts/vllm_cpu_env.py builds. A LocalCluster starts and stops the processes."""

import json
import os
import re
import runpy
import shlex
import urllib.request
from multiprocessing.connection import Client
from pathlib import Path
from types import SimpleNamespace

import psutil

from support import vllm_models
from support.nodes import status
from support.waiting import until

CHECKOUT = Path(__file__).parents[2]
ENVIRONMENT = SimpleNamespace(**runpy.run_path(str(CHECKOUT / "scripts/vllm_cpu_env.py")))
MODEL = "smollm"

_START_S = 600
_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def transfer_config(**settings):
    """The flag's value, as users copy it from the docs."""
    flag = re.search(r"--kv-transfer-config[\s\\]+('.*?')", (CHECKOUT / "docs/vllm.md").read_text(), re.DOTALL)
    config = json.loads(shlex.split(flag[1])[0])
    return config | {"kv_connector_extra_config": settings} if settings else config


class _Engine:
    def __init__(self, cluster, command, ready_text, env):
        name = f"vllm-{len(cluster.processes)}"
        self.process = cluster.run(name, command, ready_text, env=ENVIRONMENT.variables() | env, wait=False)

    def wait_ready(self):
        process = self.process
        until(lambda: process.ready_text in process.output() or process.returncode is not None, _START_S)
        assert process.returncode is None, process.output()[-8000:]
        return self

    def kill(self):
        """SIGKILL it with its engine core and workers, as when a machine is lost."""
        if self.process.returncode is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
            self.process.kill()


class VllmServer(_Engine):
    """`vllm serve` with SmolLM2 in float32, served as MODEL. Start several, then call `wait_ready` on each.

    `settings` go to the connector. Blocks have 128 tokens, and a prompt is prefilled 256 tokens a step.
    """

    def __init__(self, cluster, socket, *flags, blocks=64, **settings):
        address = cluster.free_address()
        self.url = f"http://{address}"
        command = [ENVIRONMENT.FOLDER / "bin/vllm", "serve", vllm_models.smollm(), "--served-model-name", MODEL]
        command += ["--host", "127.0.0.1", "--port", address.rpartition(":")[2], "--dtype", "float32"]
        command += ["--enforce-eager", "--max-model-len", 1536, "--max-num-batched-tokens", 256]
        command += ["--kv-cache-memory-bytes", blocks * 128 * 46_080, "--enable-prompt-tokens-details"]
        command += ["--distributed-executor-backend", "uni"]
        command += ["--kv-transfer-config", json.dumps(transfer_config(**settings)), *flags]
        env = {"KVMESH_SOCKET": str(socket), "KVMESH_ENGINE_URL": self.url}
        super().__init__(cluster, command, "Application startup complete", env)

    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=300)

    def metric(self, name, label=""):
        """The sum of a metric's samples, or of those whose labels contain `label`."""
        with _LOCAL.open(f"{self.url}/metrics", timeout=60) as response:
            samples = re.findall(rf"^{re.escape(name)}({{.*}}) (\S+)$", response.read().decode(), re.MULTILINE)
        assert samples, f"/metrics has no {name}"
        return sum(float(value) for labels, value in samples if label in labels)

    def growth(self, name, label=""):
        """A function that tells how much a counter has grown since now."""
        before = self.metric(name, label)
        return lambda: self.metric(name, label) - before


class Site:
    """Two servers beside two nodes, under one controller. The first starts with no node, and has few blocks."""

    def __init__(self, cluster):
        self.cluster, self.controller = cluster, cluster.controller()
        self.nodes = [cluster.node(controllers=[self.controller], host_memory="512MiB") for _ in range(2)]
        self.nodes[0].stop()
        self.servers = [VllmServer(cluster, self.nodes[0].socket, blocks=13), VllmServer(cluster, self.nodes[1].socket)]

    def revive(self):
        """Start whatever is not running, and wait until each engine has registered with its node."""
        for server, node in zip(self.servers, self.nodes, strict=True):
            if server.process.returncode is not None:
                server.process.start(wait=False)
            server.wait_ready()
            if node.returncode is not None:
                node.start()
            until(lambda node=node: any(engine.ranks for engine in status(node).engines), 60)


class VllmOffline(_Engine):
    """`vllm.LLM` in a process of its own, which starts much sooner than a server. See vllm_offline.py for its calls.

    Given a list of sockets, each rank attaches to its own, and the scheduler to the first.
    """

    def __init__(self, cluster, socket, model, **arguments):
        self._address = f"\0kvmesh-test-{cluster.free_address()}"
        self._connection = None
        arguments |= {"model": str(model), "kv_transfer_config": transfer_config()}
        command = [ENVIRONMENT.PYTHON, "-P", Path(__file__).with_name("vllm_offline.py")]
        sockets = list(map(str, socket if isinstance(socket, list) else [socket]))
        env = {"KVMESH_SOCKET": sockets[0], "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        if len(sockets) > 1:
            connector = {"kv_connector": "RanksApart", "kv_connector_module_path": "support.vllm_ranks_apart"}
            arguments["kv_transfer_config"] |= connector
            env["SOCKETS_BY_RANK"] = os.pathsep.join(sockets)
            env["PYTHONPATH"] = os.pathsep.join([ENVIRONMENT.variables()["PYTHONPATH"], str(CHECKOUT / "tests")])
        super().__init__(cluster, [*command, self._address[1:], json.dumps(arguments)], "ready for calls", env)

    def call(self, name, *args, **kwargs):
        self._connection = self._connection or Client(self.wait_ready()._address)
        self._connection.send((name, args, kwargs))
        try:
            return self._connection.recv()
        except EOFError:
            raise AssertionError(self.process.output()[-8000:]) from None
