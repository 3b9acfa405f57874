"""Replicas and etcd members that die, freeze or lose everything, under nodes that keep changing.

The deadlines here are the product's promises, so run these on a machine that is not overloaded.
"""

import asyncio
import json
import random
import shutil
import subprocess
import time

import grpc
import pytest

import kvmesh
from kvmesh_api.v1.admin_pb2_grpc import AdminServiceServicer, add_AdminServiceServicer_to_server
from kvmesh_api.v1.model_pb2 import DISK, HOST
from kvmesh_cli.local import LocalCluster, Process
from kvmesh_controller.config import ControllerConfig
from kvmesh_controller.controller import serve
from support.members import Members, agree, keys_of, placement
from support.nodes import metric
from support.pages import Pages, prompt
from support.waiting import until

FAILOVER_S, DEATH_S = 5, 10


@pytest.fixture
def members():
    with Members() as running:
        yield running


class Rig:
    """Three etcd members, two replicas, and six nodes that hold parts of one prompt."""

    def __init__(self, local, members):
        self.etcd = local.etcd(3)
        self.replicas = [local.controller(etcd=self.etcd) for _ in range(2)]
        self.nodes = [members.add(f"node-{number}", self.replicas) for number in range(6)]
        self.tokens, self._rng = prompt(2000), random.Random(0)
        self._keys = keys_of(self.tokens)

    def churn(self):
        for node in self.nodes:
            for tier in (0, DISK, HOST):
                node.set(self._rng.sample(self._keys, 200), tier)

    def settle(self, replicas=None, timeout_s=20):
        until(lambda: agree(replicas or self.replicas, self.nodes, self.tokens), timeout_s, step_s=0.1)

    def finds_new_chunks_within(self, seconds):
        """Every node stores something, and its neighbour must find it."""
        deadline, fresh = time.monotonic() + seconds, [keys_of(prompt(1)) for _ in self.nodes]
        for node, keys in zip(self.nodes, fresh, strict=True):
            node.set(keys)
        for asker, keys in zip([*self.nodes[1:], self.nodes[0]], fresh, strict=True):
            until(lambda asker=asker, keys=keys: asker.locate(keys), deadline - time.monotonic(), step_s=0.05)


@pytest.fixture(scope="module")
def shared_rig():
    with LocalCluster() as local, Members() as running:
        rig = Rig(local, running)
        rig.directory = local.directory
        yield rig


@pytest.fixture
def rig(shared_rig):
    shared_rig.churn()
    shared_rig.settle()
    yield shared_rig
    shared_rig.churn()
    shared_rig.settle()
    assert not any(
        "Traceback" in one.log.read_text() or "damaged" in one.log.read_text() for one in shared_rig.replicas
    )


def etcdctl(member, *words):
    command = ["etcdctl", "--endpoints", member.address, "--write-out", "json", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def new_journals(replicas):
    return sum(metric(replica, "kvmesh_controller_joins_total", outcome="new") for replica in replicas)


FAULTS = [(Process.kill, Process.start), (Process.freeze, Process.thaw)]


@pytest.mark.parametrize(("fail", "heal"), FAULTS)
@pytest.mark.parametrize("victim", [0, 1])
def test_hits_resume_without_a_replica_and_no_node_has_to_start_again(rig, fail, heal, victim):
    survivors = [rig.replicas[1 - victim]]
    before = new_journals(survivors)
    fail(rig.replicas[victim])
    try:
        rig.churn()
        rig.finds_new_chunks_within(FAILOVER_S)
        rig.settle(survivors)
        assert new_journals(survivors) == before
    finally:
        heal(rig.replicas[victim])


@pytest.mark.parametrize(("fail", "heal"), FAULTS)
@pytest.mark.parametrize("victim", ["leader", "followed"])
def test_hits_resume_without_an_etcd_member(rig, fail, heal, victim):
    def is_victim(member):
        if victim == "followed":
            return rig.replicas[0].output().rpartition("following etcd at ")[2].startswith(member.address)
        status = etcdctl(member, "endpoint", "status")[0]["Status"]
        return status["leader"] == status["header"]["member_id"]

    fail(member := next(filter(is_victim, rig.etcd)))
    try:
        rig.churn()
        rig.finds_new_chunks_within(FAILOVER_S)
        rig.settle()
    finally:
        heal(member)


@pytest.mark.parametrize("empty", [False, True])
def test_replicas_answer_without_etcd_and_placement_is_rebuilt_when_it_returns(rig, empty):
    rig.nodes[0].set(keys := keys_of(prompt(1)))
    until(lambda: all(node.locate(keys) for node in rig.nodes[1:]))
    for member in rig.etcd:
        member.kill()
    until(lambda: not any(node.reporter.connected for node in rig.nodes))
    until(lambda: all(metric(one, "kvmesh_controller_lag_seconds") > 2 for one in rig.replicas), step_s=0.2)
    assert agree(rig.replicas, rig.nodes, rig.tokens)
    assert all(node.locate(keys) for node in rig.nodes[1:])
    rig.churn()
    for member in rig.etcd:
        if empty:
            shutil.rmtree(rig.directory / member.name)
        member.start(wait=False)
    for member in rig.etcd:
        member.wait_ready()
    rig.settle(timeout_s=DEATH_S)


@pytest.mark.parametrize("later_changes", [0, 1])
def test_a_replica_that_sleeps_through_a_compaction_catches_up(cluster, members, later_changes):
    """With no later change, history is compacted to exactly the deletion that it missed."""
    [etcd], tokens = cluster.etcd(), prompt(10)
    sleeper, awake = (cluster.controller(etcd=[etcd]) for _ in range(2))
    stays, leaves = (members.add(name, [awake]) for name in ("stays", "leaves"))
    for node in (stays, leaves):
        node.set(keys_of(tokens))
    until(lambda: agree([sleeper, awake], [stays, leaves], tokens))
    sleeper.freeze()
    etcd.kill()
    etcd.start()
    until(lambda: awake.output().count("following etcd") > 1 and stays.reporter.connected and leaves.reporter.connected)
    leaves.leave()
    stays.set(keys_of(tokens)[:later_changes], DISK)
    until(lambda: agree([awake], [stays], tokens))
    revision = etcdctl(etcd, "get", "any")["header"]["revision"]
    subprocess.run(["etcdctl", "--endpoints", etcd.address, "compact", "--physical", str(revision)], check=True)
    sleeper.thaw()
    until(lambda: agree([sleeper], [stays], tokens))


def test_a_node_whose_records_are_damaged_reports_again(cluster, members):
    [etcd], tokens = cluster.etcd(), prompt(10)
    replica = cluster.controller(etcd=[etcd])
    node = members.add("node", [replica])
    node.set(keys_of(tokens))
    until(lambda: agree([replica], [node], tokens))
    etcdctl(etcd, "put", "--ignore-lease", "/kvmesh/nodes/node/engines", "not a message")
    until(lambda: new_journals([replica]) == 2, step_s=0.1)
    until(lambda: agree([replica], [node], tokens))
    assert metric(replica, "kvmesh_controller_damaged_records_total") == 1


def test_a_node_leaves_a_replica_that_has_lost_etcd_before_its_lease_ends(cluster, members):
    etcd, tokens = cluster.etcd(3), prompt(10)
    replicas = [cluster.controller(etcd=[member]) for member in etcd[:2]]
    nodes = [members.add(f"node-{number}", replicas) for number in range(12)]
    for node in nodes:
        node.set(keys_of(tokens))
    until(lambda: agree(replicas, nodes, tokens))
    before, stranded = new_journals(replicas), new_journals(replicas[:1])
    etcd[0].kill()
    until(lambda: metric(replicas[1], "kvmesh_controller_joins_total", outcome="resumed") >= stranded, step_s=0.2)
    assert new_journals(replicas) == before and agree(replicas[1:], nodes, tokens)


@pytest.mark.parametrize("with_etcd", [False, True])
def test_real_nodes_vanish_when_they_die_or_leave_and_come_back_when_they_wake(cluster, with_etcd):
    replica = cluster.controller(etcd=cluster.etcd() if with_etcd else [])
    nodes = [cluster.node("--transport", "tcp", name=name, controllers=[replica]) for name in "abcd"]
    tokens, (killed, frozen, restarted, stopped) = prompt(256), nodes
    for node in nodes:
        with kvmesh.connect(node.socket, timeout=20) as client:
            assert (pages := Pages()).store(pages.register(client), tokens) == 256

    def holders():
        return set(placement(replica, tokens))

    until(lambda: holders() == set("abcd"))
    stopped.stop()
    until(lambda: holders() == set("abc"), timeout_s=1)
    restarted.kill()
    restarted.start()
    until(lambda: holders() == set("ab"), timeout_s=2)
    killed.kill()
    frozen.freeze()
    until(lambda: holders() == set(), timeout_s=DEATH_S)
    frozen.thaw()
    until(lambda: holders() == {"b"})
    replica.kill()
    replica.start()
    until(lambda: holders() == {"b"}, timeout_s=FAILOVER_S)


def test_etcd_stays_the_same_size_under_churn(cluster, members):
    [etcd], tokens, rng = cluster.etcd(), prompt(8000), random.Random(0)
    replica, stop = Process("replica", [], {}, cluster.directory / "log", "", cluster.free_address()), asyncio.Event()
    config = ControllerConfig(replica.address, (etcd.address,), history_s=1)
    serving = members.run(lambda: [asyncio.create_task(serve(config, stop))])
    nodes, keys, sizes = [members.add(f"node-{number}", [replica]) for number in range(2)], keys_of(tokens), []
    try:
        for _ in range(6):
            for _ in range(40):
                for node in nodes:
                    node.set(rng.sample(keys, 4000), rng.choice([HOST, DISK, 0]))
                time.sleep(0.1)
            sizes.append(etcdctl(etcd, "endpoint", "status")[0]["Status"]["dbSize"])
        until(lambda: agree([replica], nodes, tokens))
    finally:
        members.run(stop.set)
        members.run(asyncio.wait, serving)
    # Without folding or compaction, the last size would be three times the second.
    assert sizes[-1] < 1.5 * sizes[1], sizes


@pytest.mark.parametrize("words", [["del", "--prefix", "/"], ["put", "/kvmesh/members/idle", "junk"]])
def test_an_idle_node_reports_again_when_its_member_record_is_lost(cluster, members, words):
    [etcd], tokens = cluster.etcd(), prompt(10)
    replica = cluster.controller(etcd=[etcd])
    node = members.add("idle", [replica])
    node.set(keys_of(tokens))
    until(lambda: agree([replica], [node], tokens))
    etcdctl(etcd, *words)
    until(lambda: new_journals([replica]) == 2, DEATH_S, step_s=0.1)
    until(lambda: agree([replica], [node], tokens))


class Silent(AdminServiceServicer):
    """A node that takes a call, and never answers."""

    async def start(self):
        self.server = grpc.aio.server()
        add_AdminServiceServicer_to_server(self, self.server)
        port = self.server.add_insecure_port("127.0.0.1:0")
        await self.server.start()
        return f"127.0.0.1:{port}"

    async def Clear(self, request, context):
        await asyncio.Event().wait()


def test_more_silent_nodes_than_are_called_at_once_cost_only_their_own_results(cluster, members):
    replica = cluster.controller()
    cluster.node("--transport", "tcp", name="z", controllers=[replica], host_memory="32MiB")
    address = members.run((silent := Silent()).start)
    try:
        for number in range(70):
            members.add(f"node-{number}", [replica], address=address)
        until(lambda: metric(replica, "kvmesh_controller_nodes") == 71, step_s=0.1)
        with kvmesh.Admin(controller=replica.address, timeout=4) as admin:
            results = admin.clear(all_nodes=True).nodes
    finally:
        members.run(silent.server.stop, 0)
    assert [result.node for result in results if not result.error] == ["z"]
