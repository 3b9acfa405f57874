import sys

import pytest

from kvmesh_api.errors import InvalidRequest
from kvmesh_node.transfer.fabric import safe_transports, ucx_devices


def test_ucx_binds_only_loopback_or_the_fabric():
    assert ucx_devices("auto", "127.0.0.1", None) == ["lo"]
    assert ucx_devices("auto", "0.0.0.0", "lo") == ["lo"]
    assert ucx_devices("auto", "0.0.0.0", None) == []
    assert ucx_devices("tcp", "127.0.0.1", "lo") == []
    with pytest.raises(InvalidRequest, match="needs --fabric"):
        ucx_devices("ucx", "0.0.0.0", None)


@pytest.mark.parametrize("fabric", ["all", "^lo", "lo,missing0", "mlx5_9:1", "../lo"])
def test_a_fabric_that_is_not_an_interface_is_refused(fabric):
    with pytest.raises(InvalidRequest, match="this machine's interfaces are"):
        ucx_devices("auto", "0.0.0.0", fabric)


def test_without_nixl_auto_means_tcp_and_ucx_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl_cu12", None)
    assert ucx_devices("auto", "127.0.0.1", None) == []
    with pytest.raises(InvalidRequest, match=r"kvmesh\[ucx\]"):
        ucx_devices("ucx", "127.0.0.1", None)


@pytest.mark.parametrize(
    ("wanted", "used"),
    [("", "^sm"), ("all", "^sm"), ("posix", "^sm"), ("tcp", "tcp"), ("rc,sm,cma,tcp", "rc,tcp"), ("^ud", "^ud,sm")],
)
def test_shared_memory_is_never_used(wanted, used):
    assert safe_transports(wanted) == used
