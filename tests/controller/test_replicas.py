"""Two real replicas over a real etcd, all under TLS. Failures that take seconds are in tests/faults."""

import queue
import random

import grpc
import pytest

from kvmesh_api.channels import network_channel
from kvmesh_api.limits import PROTOCOL
from kvmesh_api.v1 import admin_pb2, admin_pb2_grpc
from kvmesh_api.v1.controller_pb2 import Join, LocateRequest, ReportRequest, RouteRequest
from kvmesh_api.v1.controller_pb2_grpc import ControllerServiceStub
from kvmesh_api.v1.model_pb2 import DISK, HOST, Engine, EngineStatus
from kvmesh_api.v1.records_pb2 import Engines, JournalEntry, Models
from kvmesh_cli.certs import issue_all
from kvmesh_cli.local import LocalCluster
from support.fuzzing import mutated_bytes, scramble
from support.members import MODEL, Members, agree, keys_of, placement
from support.nodes import metric
from support.pages import prompt
from support.waiting import until

Status = grpc.StatusCode


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    issue_all(directory := tmp_path_factory.mktemp("tls") / "certs", etcd_hosts=["127.0.0.1"])
    return directory


@pytest.fixture(scope="module")
def replicas(certs):
    with LocalCluster(tls=certs) as local:
        etcd = local.etcd(tls=certs / "etcd/server")
        started = [local.controller("--etcd-tls", certs / "etcd/client", etcd=etcd) for _ in range(2)]
        yield started
        assert not any("Traceback" in replica.output() for replica in started)


@pytest.fixture
def members():
    with Members() as running:
        yield running


def test_every_replica_learns_what_nodes_tell_any_and_a_restarted_one_reads_it_back(replicas, members, certs):
    rng, tokens = random.Random(0), prompt(10_000)
    keys = keys_of(tokens)
    nodes = [members.add(f"näme/{at}", [replica], tls=certs / "node") for at, replica in enumerate(replicas)]
    while not metric(replicas[0], "kvmesh_controller_snapshots_total"):
        for node in nodes:
            node.set(rng.sample(keys, 5000), rng.choice([HOST, DISK, 0]))
        until(lambda: agree(replicas, nodes, tokens, certs / "admin"), step_s=0.1)
    nodes[1].set(keys[:3])
    until(lambda: [(one.node, one.tiers) for one in nodes[0].locate(keys[:3])] == [("näme/1", bytes([HOST] * 3))])

    replicas[1].kill()
    nodes[1].set(keys[:100], DISK)
    assert nodes[1].locate(keys[:3]) == []
    replicas[1].start()
    until(lambda: agree(replicas, nodes, tokens, certs / "admin"), step_s=0.1)

    nodes[1].leave()
    until(lambda: agree(replicas, nodes[:1], tokens, certs / "admin"), timeout_s=5, step_s=0.1)


def test_a_second_node_under_one_name_is_told_so_and_joins_once_the_name_is_free(replicas, members, certs, caplog):
    tokens = prompt(2)
    first = members.add("twin", replicas[:1], tls=certs / "node")
    first.set(keys_of(tokens))
    until(lambda: placement(replicas[1], tokens, certs / "admin"))
    second = members.add("twin", replicas[1:], address="127.0.0.1:2", tls=certs / "node")
    second.set(keys_of(tokens), DISK)
    until(lambda: "another node is named 'twin', at 127.0.0.1:1" in caplog.text)
    assert agree(replicas, [first], tokens, certs / "admin")
    first.leave()
    until(lambda: agree(replicas, [second], tokens, certs / "admin"), step_s=0.1)


@pytest.mark.parametrize(
    ("role", "allowed"),
    [("node", {"Report", "Locate"}), ("gateway", {"Route"}), ("admin", {"Locate", "Route", "Clear"})],
)
def test_each_role_makes_only_its_own_calls(replicas, certs, role, allowed):
    with network_channel(replicas[0].address, certs / role, "controller") as channel:
        stub = ControllerServiceStub(channel)
        outcomes = {
            "Report": status_of(lambda: list(stub.Report(iter([ReportRequest()])))),
            "Locate": status_of(lambda: stub.Locate(LocateRequest())),
            "Route": status_of(lambda: stub.Route(RouteRequest())),
            "Clear": status_of(lambda: admin_pb2_grpc.AdminServiceStub(channel).Clear(admin_pb2.ClearRequest())),
        }
    assert {call for call, status in outcomes.items() if status is not Status.PERMISSION_DENIED} == allowed


def status_of(call, *arguments):
    try:
        call(*arguments)
    except grpc.RpcError as error:
        return error.code()
    return Status.OK


def stream_of(name):
    engines = Engines(engines=[EngineStatus(engine=Engine(id=name, adapters={"a": "b"}), model=MODEL, ranks=[0])])
    return [
        ReportRequest(join=Join(protocol=PROTOCOL, node=name, boot_id="boot", epoch=1, address="127.0.0.1:1")),
        ReportRequest(models=Models(models=[MODEL]), engines=engines),
        ReportRequest(entry=JournalEntry(number=1, host=bytes(range(64)))),
        ReportRequest(entry=JournalEntry(number=2, removed=bytes(range(8)), snapshot_start=1)),
    ]


def test_a_stream_at_one_replica_is_fenced_by_a_newer_one_at_another(replicas, certs):
    join, _, entry, _ = stream_of("fenced")
    requests = queue.SimpleQueue()
    with (
        network_channel(replicas[0].address, certs / "node", "controller") as old_channel,
        network_channel(replicas[1].address, certs / "node", "controller") as new_channel,
    ):
        old = ControllerServiceStub(old_channel).Report(iter(requests.get, None))
        for request in (join, entry):
            requests.put(request)
            next(old)
        join.join.epoch, join.join.resume.epoch, join.join.resume.number = 2, 1, 1
        [answer] = ControllerServiceStub(new_channel).Report(iter([join]))
        assert answer.resumed
        requests.put(ReportRequest(entry=JournalEntry(number=2)))
        requests.put(None)
        with pytest.raises(grpc.RpcError, match="a newer stream has taken over"):
            next(old)


def test_malformed_and_out_of_order_messages_get_clear_errors_and_damage_nothing(replicas, certs):
    rng, texts = random.Random(0), {"*": ["", "model", "a", "x/../y", "\0\n%", "é" * 600]}
    with (
        network_channel(replicas[0].address, certs / "node", "controller") as as_node,
        network_channel(replicas[0].address, certs / "admin", "controller") as as_admin,
    ):
        report, outcomes = as_node.stream_stream("/kvmesh.v1.ControllerService/Report"), set()
        for number in range(150):
            requests = stream_of(f"fuzz-{number}")
            if number % 3 == 0:
                scramble(rng.choice(requests), rng, texts, 0.15)
            messages = [request.SerializeToString() for request in requests]
            if number % 3 == 1:
                messages[at] = mutated_bytes(messages[at := rng.randrange(4)], rng)
            if number % 3 == 2:
                messages.insert(rng.randrange(5), rng.choice([*messages, b""]))
            outcomes.add(status_of(list, report(iter(messages), timeout=20)))
        assert outcomes == {Status.OK, Status.INVALID_ARGUMENT}

        questions = {
            "Locate": [
                LocateRequest(namespaces=[bytes(16)], hashes=bytes(32)),
                LocateRequest(model="model", tokens=[1]),
            ],
            "Route": [
                RouteRequest(model="model", tokens=[1, 2], dry_run=True),
                RouteRequest(model="a", hashes=bytes(32), chunk_tokens=1, dry_run=True),
            ],
        }
        for number in range(300):
            method = rng.choice(list(questions))
            question = type(sample := rng.choice(questions[method])).FromString(sample.SerializeToString())
            message = scramble(question, rng, texts).SerializeToString()
            ask = as_admin.unary_unary(f"/kvmesh.v1.ControllerService/{method}")
            outcomes.add(status_of(ask, mutated_bytes(message, rng) if number % 4 == 0 else message))
        assert outcomes == {Status.OK, Status.INVALID_ARGUMENT, Status.NOT_FOUND}
    assert metric(replicas[0], "kvmesh_controller_damaged_records_total") == 0
    assert not any("Traceback" in replica.output() for replica in replicas)
