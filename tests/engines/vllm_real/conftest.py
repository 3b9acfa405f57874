import pytest

from kvmesh_cli.local import LocalCluster
from support.vllm_processes import Site


@pytest.fixture(scope="session")
def _site(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("site")) as cluster:
        yield Site(cluster)


@pytest.fixture
def site(_site):
    """Servers take a minute to start, so tests share them. What one test kills is started again for the next."""
    _site.revive()
    return _site
