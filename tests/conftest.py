"""Real servers for tests."""

import pytest

import kvmesh
from kvmesh_cli.local import LocalCluster

pytest.register_assert_rewrite("support")


@pytest.fixture
def cluster(tmp_path):
    """Starts servers that last for one test."""
    with LocalCluster(tmp_path / "cluster") as local:
        yield local


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """A lone node that tests share. Keep to prompts and model names of your own, and leave it running."""
    with LocalCluster(tmp_path_factory.mktemp("node")) as local:
        yield local.node(host_memory="128MiB")


@pytest.fixture
def client(node):
    with kvmesh.connect(node.socket, timeout=20) as connected:
        yield connected
