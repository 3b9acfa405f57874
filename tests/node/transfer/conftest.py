import pytest

from kvmesh_cli.local import LocalCluster
from support.nodes import ucx_started
from support.peer_rig import Side


@pytest.fixture(scope="package")
def sides():
    """Two nodes that have UCX, and one that does not."""
    with LocalCluster() as cluster:
        transports = ("ucx", "ucx", "tcp")
        nodes = [cluster.node("--transport", one, listen=True, host_memory="128MiB", wait=False) for one in transports]
        for node in nodes:
            node.wait_ready()
        ucx_started(*nodes[:2])
        sides = [Side(node) for node in nodes]
        yield sides
        for side in sides:
            side.client.close()
        assert [node.stop() for node in nodes] == [0, 0, 0]
        assert not any("Traceback" in node.log.read_text() for node in nodes)


@pytest.fixture
def holder(sides):
    yield sides[0]
    sides[0].wait_at_rest()


@pytest.fixture(params=["ucx", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def receiver(sides, transport):
    side = sides[1 if transport == "ucx" else 2]
    with side.node.admin() as admin:
        admin.clear()
    yield side
    side.wait_at_rest()
