"""Seeded fuzzing of a real node's AdminService and PeerService, and of a controller's AdminService.

FUZZ_ROUNDS and FUZZ_SEED give a longer or another run.
"""

import os
import random
from collections import Counter

import grpc
import pytest
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from kvmesh_api.channels import network_channel
from kvmesh_api.hashes import hash_tokens
from kvmesh_api.keys import namespace_digest
from kvmesh_api.limits import PROTOCOL
from kvmesh_api.v1 import admin_pb2, peer_pb2
from kvmesh_cli.local import LocalCluster
from support.cli import TOKENS, cached_tokens, engine, store
from support.fuzzing import mutated_bytes, scramble
from support.nodes import status, tier
from support.waiting import until

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 12))
SEED = int(os.environ.get("FUZZ_SEED", 0))
ADMIN = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]
PEER = peer_pb2.DESCRIPTOR.services_by_name["PeerService"]
CLEAR_OUTCOMES = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "UNAVAILABLE", "UNIMPLEMENTED"}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as cluster:
        controller = cluster.controller()
        cluster.node("--transport", "tcp", controllers=[controller], host_memory="16MiB")
        until(lambda: controller.admin().status().nodes)
        yield cluster


def plausible(method, node, nobody):
    """A request that is mostly right, so that damage reaches past the first check."""
    prefix = hash_tokens(TOKENS, 256)
    model = next(each.model for each in status(node).models if each.model.name == "llama")
    digest = namespace_digest(model, 0, 0)
    with network_channel(node.address, None, "node") as channel:
        asked = peer_pb2.LeaseRequest(protocol=PROTOCOL, node="x", lease=b"l", namespaces=[digest])
        stock = channel.unary_unary("/kvmesh.v1.PeerService/Lease")(asked.SerializeToString())
    fields = {
        "model": "llama",
        "tokens": TOKENS,
        "end": 512,
        "slots": "[0,31]",
        "engine": "engine-0",
        "role": 1,
        "protocol": PROTOCOL,
        "node": "fuzzer",
        "lease": b"l" * 16,
        "hashes": prefix.hashes,
        "offered": b"\1\1\1",
        "namespaces": [digest],
        "namespace": peer_pb2.LeaseResponse.FromString(stock).stock[0].namespace,
        "tenant": prefix.tenant,
        "all_nodes": True,
        "timeout_seconds": 0.05,
        "peers": [nobody],
    }
    if method.name == "Offer":
        fields["source"] = nobody
    if method.name == "Fetch":
        fields["tcp"] = {"address": nobody, "token": bytes(16)}
    kind = GetMessageClass(method.input_type)
    return kind(**{name: value for name, value in fields.items() if name in kind.DESCRIPTOR.fields_by_name})


def addresses_in(request):
    """What the server might dial."""
    source = getattr(request, "source", "")
    return {*getattr(request, "peers", ()), source, request.tcp.address if hasattr(request, "tcp") else ""}


def requests(sample, rng, nobody):
    not_addresses = ["", "\0", "a b", ":", "[", "127.0.0.1:99999", "é" * 2000]
    odd = {"*": [*not_addresses, "llama", "engine-0", "%s{}\n", "[0,4194303]", "../x"]}
    odd |= dict.fromkeys(("peers", "source", "address"), (*not_addresses, nobody))
    for _ in range(ROUNDS):
        request = type(sample)()
        request.CopyFrom(sample)
        data = scramble(request, rng, odd, share=rng.choice([0.1, 0.4])).SerializeToString()
        yield data
        damaged = mutated_bytes(data, rng)
        try:
            # A changed digit would send the server to a port that is not this test's.
            if addresses_in(type(sample).FromString(damaged)) <= addresses_in(request) | {""}:
                yield damaged
        except DecodeError:
            yield damaged


@pytest.mark.parametrize(
    ("role", "service"), [("node", ADMIN), ("node", PEER), ("controller", ADMIN)], ids=["admin", "peer", "cluster"]
)
def test_a_malformed_message_gets_a_clear_answer_and_harms_nothing(cluster, role, service):
    controller, node = cluster.processes
    server, nobody = node if role == "node" else controller, cluster.free_address()
    seen, faults = Counter(), []
    with engine(node, engine="engine-0") as cache, network_channel(server.address, None, role) as channel:
        for method in service.methods:
            node.admin().clear()
            store(cache)
            send = channel.unary_stream(f"/{service.full_name}/{method.name}")
            sample, rng = plausible(method, node, nobody), random.Random(f"{SEED} {method.name}")
            for data in requests(sample, rng, nobody):
                seen[code := outcome_of(send(data, timeout=60))] += 1
                if code not in CLEAR_OUTCOMES:
                    faults.append((method.name, code, data[:200]))
        print(seen)
        assert not faults and seen["OK"] and seen["INVALID_ARGUMENT"]
        node.admin().clear()
        store(cache)
        assert cached_tokens(cache) == 768
    until(lambda: not status(node).holds)
    host = tier(node)
    assert host.free_bytes + host.cached_bytes == host.capacity_bytes
    assert "Traceback" not in node.output() + controller.output()


def outcome_of(call):
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"
