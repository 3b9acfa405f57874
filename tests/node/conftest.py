from typing import NamedTuple

import pytest

import kvmesh
from kvmesh_cli.local import LocalCluster, Process
from support.nodes import at_rest, status, ucx_started
from support.waiting import until


class Side(NamedTuple):
    node: Process
    client: kvmesh.Client
    admin: kvmesh.Admin


@pytest.fixture(scope="session")
def trio(tmp_path_factory):
    """Three nodes of 16 MiB under one controller, the last with a disk. Tests leave them running."""
    directory = tmp_path_factory.mktemp("trio")
    with LocalCluster(directory) as cluster:
        controllers, disk = [cluster.controller()], ["--disk", directory / "disk", "--disk-size", "256MiB"]
        nodes = [cluster.node(*flags, controllers=controllers, host_memory="16MiB") for flags in ([], [], disk)]
        ucx_started(*nodes)
        yield controllers[0], nodes


@pytest.fixture
def sides(trio):
    """Those nodes, emptied, each with a client and an admin."""
    for node in trio[1]:
        until(lambda node=node: status(node).controller == "connected")
    made = [Side(node, kvmesh.connect(node.socket, timeout=20), node.admin()) for node in trio[1]]
    for side in made:
        side.admin.clear()
    at_rest(*trio[1])  # A lease that an earlier test left to expire is not this one's.
    yield made
    for side in made:
        side.client.close()
        side.admin.close()
