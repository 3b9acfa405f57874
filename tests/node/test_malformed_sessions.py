"""Whatever a client sends, it gets an error, and other clients lose nothing."""

import itertools
import os
import queue
import random
import socket
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest

import kvmesh
from kvmesh.link.wire import Wire
from kvmesh_api.channels import socket_channel
from kvmesh_api.limits import MAX_CHUNKS
from kvmesh_api.sockets import companion_of
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.v1.cache_pb2_grpc import CacheServiceStub
from kvmesh_api.v1.model_pb2 import BOTH, Engine, LayerGroup, Model, Namespace
from kvmesh_api.wire import framed
from support.fuzzing import scramble
from support.nodes import at_rest, status
from support.pages import Pages, prompt
from support.waiting import until

MODEL = Model(name="fuzz", weights="w", layout="l", chunk_tokens=16, world=1, groups=[LayerGroup(block_tokens=16)])
TEXTS = {"*": ["", "x", "\n[red]", "y" * 2000], "destination": ["", "x", "127.0.0.1:1"], "sources": ["", "127.0.0.1:1"]}


@contextmanager
def greeted(node):
    """A client's token, and its end of the session's socket."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as companion:
        companion.connect(str(companion_of(node.socket)))
        hello, (arena, session), _, _ = socket.recv_fds(companion, 1 << 16, 2)
        os.close(arena)
        with socket.socket(fileno=session) as connection:
            yield pb.Hello.FromString(hello).token, connection


@contextmanager
def over_grpc(node, _):
    def replies(stream):
        try:
            for message in stream:
                yield from message.replies
        except grpc.RpcError as error:
            yield pb.Reply(failure=pb.Failure(code=error.code().value[0], message=error.details()))

    with socket_channel(node.socket) as channel:
        outgoing = queue.SimpleQueue()
        stream = CacheServiceStub(channel).Session(iter(outgoing.get, None), timeout=60)
        try:
            yield lambda call: outgoing.put(pb.Calls(calls=[call])), replies(stream)
        finally:
            outgoing.put(None)


@contextmanager
def over_its_socket(_, connection):
    with closing(Wire(connection)) as wire:
        yield wire.send, wire.replies()


@pytest.fixture(params=[over_grpc, over_its_socket])
def raw_session(request):
    @contextmanager
    def opened(node, protocol=1, token=None):
        with greeted(node) as (own_token, connection), request.param(node, connection) as (send, replies):
            send(pb.Call(ping=pb.Ping(protocol=protocol, token=token or own_token)))
            yield send, replies

    return opened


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


def test_malformed_and_out_of_order_calls_get_errors_and_grants_stay_in_the_arena(cluster, raw_session):
    node, pages, tokens, seen = cluster.node(host_memory="8MiB", listen=True), Pages(), prompt(1024), set()
    with kvmesh.connect(node.socket) as client:
        pages.store(cache := pages.register(client), tokens)
        cache.publish(tokens, pages.compute(tokens), ttl=600, ticket=(ticket := cache.ticket(tokens))).result()
        for seed in range(6):
            rng = random.Random(seed)
            with raw_session(node) as (send, replies):
                for number in range(1, 1000):
                    send(plausible_call(rng, number))
                send(pb.Call())
                send(pb.Call(id=10**6, ping=pb.Ping()))
                for reply in replies:
                    seen.add(reply.WhichOneof("body"))
                    rows = np.frombuffer(reply.grant.extents, "<i8").reshape(-1, 5)
                    assert (rows >= 0).all() and (rows[:, 3] + rows[:, 4] <= 8 << 20).all()
                    if reply.id == 10**6:
                        break
                assert reply.id == 10**6
        assert cache.pull(ticket, tokens, ids := pages.take(1024)).result() == pages.valid(tokens, ids) == 1024
    assert seen >= {"failure", "hit", "grant"}
    with node.admin() as admin:
        admin.clear()
    at_rest(node, timeout_s=70)


@pytest.mark.parametrize(("opening", "cause"), [({"protocol": 9}, "protocol version 9"), ({"token": b"x"}, "token")])
def test_a_bad_opening_is_refused(node, raw_session, opening, cause):
    with raw_session(node, **opening) as (_, replies):
        (refusal,) = replies
    assert cause in refusal.failure.message
    assert refusal.failure.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]


@pytest.mark.parametrize(("junk", "cause"), [(b"\xff" * 4, "the limit is"), (b"\2\0\0\0\xff\xff", "malformed")])
def test_junk_on_a_sessions_socket_ends_that_session_with_the_cause(node, client, junk, cause):
    with greeted(node) as (token, connection):
        connection.sendall(framed(pb.Calls(calls=[pb.Call(ping=pb.Ping(protocol=1, token=token))])) + junk)
        assert cause in list(Wire(connection).replies())[-1].failure.message
    pages = Pages()
    assert pages.store(pages.register(client), prompt(256)) == 256


def test_random_bytes_and_half_messages_leave_no_client_or_descriptor_behind(cluster):
    node, rng = cluster.node(host_memory="4MiB"), random.Random(0)
    descriptors = Path(f"/proc/{node.pid}/fd")
    before = len(list(descriptors.iterdir()))
    for _ in range(200):
        with greeted(node) as (token, connection):
            calls = [pb.Call(ping=pb.Ping(protocol=1, token=token)), *(plausible_call(rng, i) for i in range(1, 9))]
            data = bytearray(b"".join(framed(pb.Calls(calls=[call])) for call in calls))
            data[rng.randrange(len(data))] = rng.randrange(256)
            connection.sendall(data[: rng.randrange(len(data))])
            connection.shutdown(socket.SHUT_WR)
            list(Wire(connection).replies())
    until(lambda: len(list(descriptors.iterdir())) <= before)
    assert status(node).clients == 0
    at_rest(node)


def test_open_transfers_are_capped_by_the_keys_that_they_name(cluster, raw_session):
    namespaces = [Namespace(model=MODEL, chunk_bytes=5000)]
    register = pb.Register(cache=1, model=MODEL, namespaces=namespaces, engine=Engine(id="e", role=BOTH))
    wanted = [b"\1" + bytes(MAX_CHUNKS - 1)]
    store = pb.Store(chunks=pb.Chunks(cache=1, hashes=bytes(16 * MAX_CHUNKS), tenant=b"t" * 8, wanted=wanted))
    with raw_session(cluster.node()) as (send, replies):
        send(pb.Call(register=register))
        for number in 1, 2, 3:
            send(pb.Call(id=number, store=store))
        answers = (reply for reply in replies if reply.id)
        kinds = {reply.id: reply.WhichOneof("body") for reply in itertools.islice(answers, 3)}
    assert kinds == {1: "grant", 2: "grant", 3: "failure"}
