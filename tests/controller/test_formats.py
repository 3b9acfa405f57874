"""Records that earlier releases left in etcd. Never regenerate a fixture: add one for each new format."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from kvmesh_api.errors import Unavailable
from kvmesh_api.v1.model_pb2 import DISK, HOST, PREFILL
from kvmesh_api.v1.records_pb2 import StoreFormat
from kvmesh_cli.local import LocalCluster
from support.members import placement

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def local():
    with LocalCluster() as started:
        started.etcd()
        yield started


def etcdctl(local, *words, value=None):
    command = ["etcdctl", "--endpoints", local.processes[0].address, "--write-out", "json", *words]
    return json.loads(subprocess.run(command, input=value, capture_output=True, check=True).stdout)


def test_format_1_opens_whole(local):
    """Node one has folded its journal and reconnected since. Node two has an engine."""
    lease = f"{etcdctl(local, 'lease', 'grant', '600')['ID']:x}"
    for key, value in json.loads((FIXTURES / "format-1.json").read_text()).items():
        etcdctl(local, "put", "--lease", lease, key, value=base64.b64decode(value))
    controller = local.controller(etcd=local.processes[:1])
    assert placement(controller, range(6)) == {
        "rack/1": bytes([HOST, HOST, DISK, DISK, 0, HOST]),
        "two": bytes([HOST, 0, 0, 0, 0, 0]),
    }
    with controller.admin() as admin:
        [ranked] = admin.route("sql").engines
    assert (ranked.address, ranked.status.engine.id, ranked.status.engine.role) == ("127.0.0.1:2", "engine", PREFILL)
    assert "damaged" not in controller.output()


def test_a_newer_format_is_refused_untouched(local):
    etcdctl(local, "put", "/newer/format", value=StoreFormat(version=2, id=b"id").SerializeToString())
    before = etcdctl(local, "get", "--prefix", "/newer")["kvs"]
    with pytest.raises(Unavailable, match="records of format 2, and this release reads format 1"):
        local.controller("--etcd-prefix", "/newer", etcd=local.processes[:1])
    assert etcdctl(local, "get", "--prefix", "/newer")["kvs"] == before
