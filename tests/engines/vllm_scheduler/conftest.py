"""These tests import vLLM into pytest's own process. Its environment goes last on the path, behind ours."""

import logging
import os
import sys

import pytest

from kvmesh_cli.local import LocalCluster
from support.nodes import at_rest
from support.vllm_processes import ENVIRONMENT

sys.path.append(str(ENVIRONMENT.PACKAGES))
os.environ.update({name: value for name, value in ENVIRONMENT.variables().items() if not name.startswith("PYTHON")})


@pytest.fixture(scope="package")
def cluster():
    with LocalCluster() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def nodes(cluster):
    controller = cluster.controller()
    return [cluster.node(controllers=[controller]) for _ in range(2)]


@pytest.fixture
def node(nodes):
    return nodes[0]


@pytest.fixture
def start(nodes):
    """Starts engines, by default beside the first node. Afterwards, while they still run, nothing may be leased."""
    from support.vllm_rig import Engine
    from support.vllm_specs import FULL

    engines = []

    def start(layers=FULL, *, beside=nodes[0], attached=True, **options):
        sockets = [node.socket for node in beside] if isinstance(beside, list) else beside.socket
        engines.append(Engine(sockets, layers, **options))
        return engines[-1].wait_attached() if attached else engines[-1]

    yield start
    try:
        for node in nodes:
            node.thaw()
            at_rest(node, timeout_s=8)  # sooner than a forgotten lease would expire
    finally:
        for engine in engines:
            engine.close()


@pytest.fixture
def log():
    """The connector's log lines."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("vllm.kvmesh")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
