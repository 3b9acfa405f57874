"""A session's socket, with the test as the node."""

import socket
import threading
from contextlib import closing

import pytest

from kvmesh.link.wire import Wire
from kvmesh_api.v1 import cache_pb2 as pb
from kvmesh_api.wire import framed, take_message


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    theirs.settimeout(20)
    with closing(Wire(ours)) as wire, theirs:
        yield wire, theirs


def calls_on(connection):
    received = bytearray()
    while data := connection.recv(5000):
        received += data
        while (message := take_message(received)) is not None:
            yield from pb.Calls.FromString(message).calls


def test_threads_send_without_blocking_while_nobody_reads_and_each_ones_calls_arrive_whole_and_in_order(ends):
    def send_many(cache):
        for number in range(300):
            wire.send(pb.Call(id=number, lookup=pb.Lookup(cache=cache, hashes=bytes([cache]) * number * 50)))

    wire, node = ends
    threads = [threading.Thread(target=send_many, args=[cache]) for cache in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wire.unsent
    arrived, calls = {cache: [] for cache in range(4)}, calls_on(node)
    for _ in range(1200):
        call = next(calls)
        assert call.lookup.hashes == bytes([call.lookup.cache]) * call.id * 50
        arrived[call.lookup.cache].append(call.id)
    assert list(arrived.values()) == [list(range(300))] * 4


def test_an_interrupt_in_the_middle_of_a_message_ends_the_session(ends, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    wire, node = ends
    monkeypatch.setattr(wire._patient, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        wire.send(pb.Call(id=1, lookup=pb.Lookup(hashes=bytes(8 << 20))))
    wire.send(pb.Call(id=2, ping=pb.Ping()))
    assert (list(calls_on(node)), list(wire.replies())) == ([], [])


def test_replies_may_arrive_in_any_pieces(ends):
    wire, node = ends
    replies = [pb.Reply(id=number, grant=pb.Grant(extents=bytes(number * 40_000))) for number in range(4)]

    def answer():
        node.sendall(b"".join(framed(pb.Replies(replies=[reply])) for reply in replies) + b"\x09\0\0\0half")
        node.shutdown(socket.SHUT_WR)

    threading.Thread(target=answer).start()
    assert list(wire.replies()) == replies
