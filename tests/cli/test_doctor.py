"""What doctor says of faults. Its checks of a healthy cluster are in test_commands.py."""

import os
import socket

from kvmesh_api.v1.admin_pb2 import NodeStatus, PeerStatus, StatusResponse, TierStatus
from kvmesh_api.v1.model_pb2 import DISK, HOST
from kvmesh_cli.doctor import machine
from kvmesh_cli.doctor.cluster import check_status
from support.cli import cli
from support.waiting import until


def test_a_missing_a_stale_and_a_forbidden_socket_each_get_their_fix(cluster):
    path = cluster.directory / "n.sock"
    assert "mount the whole directory" in machine.check_sockets(path).fix
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    assert "stale socket" in machine.check_sockets(path).fix
    path.chmod(0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root may open any socket.
    try:
        assert "--socket-group" in machine.check_sockets(path).fix
    finally:
        os.seteuid(user)


def test_a_failed_tier_a_failed_peer_and_a_silent_node_are_named():
    tiers = [TierStatus(tier=HOST), TierStatus(tier=DISK, error="No space left on device")]
    peers = [PeerStatus(address="b:7400", healthy=True), PeerStatus(address="c:7400")]
    status = StatusResponse(nodes=[NodeStatus(name="a", tiers=tiers, peers=peers), NodeStatus(name="d", error="gone")])
    assert [finding[:3] for finding in check_status(status) if finding.fix and finding.check != "engines"] == [
        ("tiers", "fail", "a's disk tier: No space left on device"),
        ("peers", "warn", "a's last exchange with c:7400 failed"),
        ("node", "fail", "d does not answer: gone"),
    ]


def test_a_controller_without_nodes_and_then_without_etcd(cluster):
    (etcd,) = cluster.etcd()
    controller = cluster.controller(etcd=[etcd])
    where = ("--controller", controller.address)
    assert "no node has joined" in cli("doctor", *where).out
    etcd.kill()
    with controller.admin() as admin:
        until(lambda: not admin.status().controller.store_reachable)
    outcome = cli("doctor", *where)
    assert "cannot reach etcd" in outcome.out and outcome.error == "error: 1 check failed: controller\n"


def test_a_ucx_that_hangs_is_a_failure(monkeypatch):
    monkeypatch.setattr(machine, "_UCX_DEADLINE_S", 0.001)
    finding = machine.check_ucx()
    assert finding.result == "fail" and "hangs" in finding.detail
