"""Whatever a client sends, it gets an error, and other clients lose nothing."""

import itertools
import queue
import random
import socket
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

import kvmesh
from kvmesh_api.channels import socket_channel
from kvmesh_api.limits import MAX_CHUNKS
from kvmesh_api.sockets import companion_of
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.v1.cache_pb2_grpc import CacheServiceStub
from kvmesh_api.v1.model_pb2 import BOTH, Engine, LayerGroup, Model, Namespace
from support.fuzzing import scramble
from support.nodes import at_rest
from support.pages import Pages, prompt

MODEL = Model(name="fuzz", weights="w", layout="l", chunk_tokens=16, world=1, groups=[LayerGroup(block_tokens=16)])
TEXTS = {"*": ["", "x", "\n[red]", "y" * 2000], "destination": ["", "x", "127.0.0.1:1"], "sources": ["", "127.0.0.1:1"]}


@contextmanager
def raw_session(node, protocol=1, token=None):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as companion, socket_channel(node.socket) as channel:
        companion.connect(str(companion_of(node.socket)))
        hello, outgoing = pb.Hello.FromString(companion.recv(1 << 16)), queue.SimpleQueue()
        outgoing.put(pb.Calls(calls=[pb.Call(ping=pb.Ping(protocol=protocol, token=token or hello.token))]))
        try:
            yield outgoing, CacheServiceStub(channel).Session(iter(outgoing.get, None), timeout=60)
        finally:
            outgoing.put(None)


def plausible_call(rng, number):
    count, earlier = rng.randint(1, 6), rng.randint(max(0, number - 12), number)
    named = {"cache": 1, "hashes": b"".join(bytes([rng.randrange(40)]) * 16 for _ in range(count)), "tenant": b"t" * 8}
    hand_off = pb.HandOff(ticket=bytes([rng.randrange(4)]) * 16, tail_tokens=rng.randrange(2), ttl_seconds=0.1)
    chunks = pb.Chunks(**named, wanted=[b"\1" * count], hand_off=hand_off if rng.random() < 0.3 else None)
    namespaces = [Namespace(model=MODEL, chunk_bytes=5000)]
    bodies = {
        "register": pb.Register(cache=1, model=MODEL, namespaces=namespaces, engine=Engine(id="e", role=BOTH)),
        "lookup": pb.Lookup(**named),
        "store": pb.Store(chunks=chunks),
        "retrieve": pb.Retrieve(chunks=chunks),
        "commit": pb.Commit(call=earlier),
        "advance": pb.Advance(call=earlier),
        "release": pb.Release(call=earlier),
        "renew": pb.Renew(call=earlier),
        "drop": pb.Drop(cache=1, hand_off=hand_off),
        "unregister": pb.Unregister(cache=rng.randrange(8)),
        "answer": pb.Answer(question=1),
        "report_allocations": pb.ReportAllocations(cache=1, allocations=[pb.Allocation(request="r", block_ids=[1])]),
    }
    kind = rng.choice(list(bodies))
    body = scramble(bodies[kind], rng, TEXTS, 0.15) if rng.random() < 0.4 else bodies[kind]
    return pb.Call(id=number if rng.random() < 0.95 else earlier, **{kind: body})


def test_malformed_and_out_of_order_calls_get_errors_and_grants_stay_in_the_arena(cluster):
    node, pages, tokens, seen = cluster.node(host_memory="8MiB", listen=True), Pages(), prompt(1024), set()
    with kvmesh.connect(node.socket) as client:
        pages.store(cache := pages.register(client), tokens)
        cache.publish(tokens, pages.compute(tokens), ttl=600, ticket=(ticket := cache.ticket(tokens))).result()
        for seed in range(6):
            rng = random.Random(seed)
            with raw_session(node) as (outgoing, incoming):
                for number in range(1, 1000, 4):
                    outgoing.put(pb.Calls(calls=[plausible_call(rng, number + i) for i in range(4)]))
                outgoing.put(pb.Calls(calls=[pb.Call(), pb.Call(id=10**6, ping=pb.Ping())]))
                for reply in (reply for replies in incoming for reply in replies.replies):
                    seen.add(reply.WhichOneof("body"))
                    rows = np.frombuffer(reply.grant.extents, "<i8").reshape(-1, 5)
                    assert (rows >= 0).all() and (rows[:, 3] + rows[:, 4] <= 8 << 20).all()
                    if reply.id == 10**6:
                        break
        assert cache.pull(ticket, tokens, ids := pages.take(1024)).result() == pages.valid(tokens, ids) == 1024
    assert seen >= {"failure", "hit", "grant"}
    with node.admin() as admin:
        admin.clear()
    at_rest(node, timeout_s=70)


@pytest.mark.parametrize(("opening", "cause"), [({"protocol": 9}, "protocol version 9"), ({"token": b"x"}, "token")])
def test_a_bad_opening_is_refused(node, opening, cause):
    with raw_session(node, **opening) as (_, incoming), pytest.raises(grpc.RpcError, match=cause) as refusal:
        next(incoming)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_open_transfers_are_capped_by_the_keys_that_they_name(cluster):
    namespaces = [Namespace(model=MODEL, chunk_bytes=5000)]
    register = pb.Register(cache=1, model=MODEL, namespaces=namespaces, engine=Engine(id="e", role=BOTH))
    wanted = [b"\1" + bytes(MAX_CHUNKS - 1)]
    store = pb.Store(chunks=pb.Chunks(cache=1, hashes=bytes(16 * MAX_CHUNKS), tenant=b"t" * 8, wanted=wanted))
    with raw_session(cluster.node()) as (outgoing, incoming):
        outgoing.put(pb.Calls(calls=[pb.Call(register=register)]))
        for number in 1, 2, 3:
            outgoing.put(pb.Calls(calls=[pb.Call(id=number, store=store)]))
        answers = (reply for replies in incoming for reply in replies.replies if reply.id)
        kinds = {reply.id: reply.WhichOneof("body") for reply in itertools.islice(answers, 3)}
    assert kinds == {1: "grant", 2: "grant", 3: "failure"}
