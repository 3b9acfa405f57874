import pytest

from kvmesh_cli.local import LocalCluster
from support.kubernetes import ApiServer


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield ApiServer(cluster)
