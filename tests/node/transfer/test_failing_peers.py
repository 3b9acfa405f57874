import queue
import threading

import grpc
import pytest

from kvmesh_api.v1.fetch_pb2 import FetchResponse
from kvmesh_node.transfer import frames
from support.nodes import metric
from support.peer_rig import BLOCK_BYTES, CHUNKS, Relay, dial, is_closed, kv_of
from support.waiting import until


def fetches_again(receiver, holder, transport):
    tokens = holder.store()
    until(lambda: receiver.fetch(holder.node.address, tokens).result().chunks == CHUNKS)
    assert receiver.load(tokens) == CHUNKS
    assert next(peer.transport for peer in receiver.status().peers if peer.address == holder.node.address) == transport


class Held:
    """A relay's script that keeps the request, and says nothing."""

    def __init__(self):
        self.requests, self.over = queue.Queue(), threading.Event()

    def __call__(self, request):
        self.requests.put(request)
        self.over.wait(60)
        raise RuntimeError("the holder died")


def test_a_write_that_comes_after_its_deadline_touches_nothing(holder, receiver, transport):
    tokens, held = holder.store(), Held()
    fetches_again(receiver, holder, transport)  # so that the holder has a connection open
    with Relay(held) as relay:
        assert receiver.fetch(relay.address, tokens).result().chunks == 0
        receiver.wait_at_rest()
        held.over.set()
    # Fill all the memory, so that a late write would have to land on something.
    others = [receiver.store() for _ in range(12)]
    cached = [receiver.load(other) for other in others]
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        list(holder.peer.Fetch(held.requests.get()))
    assert [receiver.load(other) for other in others] == cached
    assert sum(cached) > 100


def test_a_frozen_holder_is_a_miss_until_it_wakes(holder, receiver, transport):
    tokens = holder.store()
    holder.node.freeze()
    try:
        assert receiver.fetch(holder.node.address, tokens).result().chunks == 0
        receiver.wait_at_rest()
    finally:
        holder.node.thaw()
    fetches_again(receiver, holder, transport)


def test_a_frozen_receiver_costs_the_holder_nothing_lasting(holder, receiver, transport):
    tokens, held = holder.store(), Held()
    with Relay(held) as relay:
        fetch = receiver.fetch(relay.address, tokens)
        request = held.requests.get(timeout=20)
        receiver.node.freeze()
        try:
            with pytest.raises(grpc.RpcError, match=r"no progress|timed out"):
                list(holder.peer.Fetch(request))
            holder.wait_at_rest()
        finally:
            receiver.node.thaw()
            held.over.set()
        assert fetch.result().chunks == 0
    fetches_again(receiver, holder, transport)


def test_a_receiver_that_is_killed_and_restarted_is_served_again(holder, receiver, transport):
    tokens, held = holder.store(), Held()
    with Relay(held) as relay:
        fetch = receiver.fetch(relay.address, tokens)
        request = held.requests.get(timeout=20)
        receiver.node.freeze()
        push = holder.peer.Fetch(request)
        until(lambda: holder.status().holds)
        receiver.node.kill()
        held.over.set()
        try:
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                list(push)
        finally:
            receiver.node.start()
    assert fetch.exception()
    until(lambda: receiver.status().models)
    fetches_again(receiver, holder, transport)


def test_a_holder_that_is_killed_and_restarted_serves_again(sides, holder):
    tokens = holder.store()
    holder.node.freeze()
    fetches = [receiver.fetch(holder.node.address, tokens) for receiver in sides[1:]]
    until(lambda: all(receiver.status().holds for receiver in sides[1:]))
    holder.node.kill()
    holder.node.start()
    assert [fetch.result().chunks for fetch in fetches] == [0, 0]
    for receiver, transport in zip(sides[1:], ("ucx", "tcp"), strict=True):
        receiver.wait_at_rest()
        fetches_again(receiver, holder, transport)


def test_a_fetch_from_a_healthy_peer_survives_the_rebuild_that_another_causes(sides, holder):
    receiver, tokens = sides[1], holder.store(1)
    rebuilds, begun = metric(receiver.node, "kvmesh_transfer_ucx_rebuilds_total"), threading.Event()

    def after_the_rebuild(request):
        begun.set()
        until(lambda: metric(receiver.node, "kvmesh_transfer_ucx_rebuilds_total") > rebuilds)
        yield from holder.peer.Fetch(request)

    with Relay(after_the_rebuild) as healthy, Relay(lambda request: 1 / 0) as broken:
        fetch = receiver.fetch(healthy.address, tokens)
        assert begun.wait(20)
        assert receiver.fetch(broken.address, holder.store(1)).result().chunks == 0
        assert (fetch.result().chunks, fetch.result().transport) == (1, "ucx")
    assert receiver.load(tokens) == 1


def test_a_peer_whose_ucx_writes_do_not_arrive_is_fetched_from_by_tcp(sides, holder):
    receiver, tokens = sides[1], holder.store(1)

    def behind_a_firewall(request):
        if request.HasField("ucx"):
            yield FetchResponse(transport="ucx")
            raise RuntimeError("a UCX write made no progress")
        yield from holder.peer.Fetch(request)

    with Relay(behind_a_firewall) as relay:
        assert receiver.fetch(relay.address, tokens).result().chunks == 0
        until(lambda: receiver.fetch(relay.address, tokens).result().chunks, step_s=0.2)
    assert receiver.load(tokens) == 1
    receiver.wait_at_rest()
    fetches_again(receiver, holder, "ucx")


def test_half_a_frame_is_broken_off_when_its_holder_dies(sides, holder):
    receiver, tokens, connections = sides[2], holder.store(1), []

    def dies_midway(request):
        connections.append(dial(request.tcp.address))
        connections[0].sendall(
            frames.HEADER.pack(request.tcp.token, 0, 1) + kv_of(tokens).tobytes()[: BLOCK_BYTES // 2]
        )
        raise RuntimeError("the holder died")

    with Relay(dies_midway) as relay:
        assert receiver.fetch(relay.address, tokens).result().chunks == 0
    with connections[0] as connection:
        assert is_closed(connection)
    receiver.wait_at_rest()


def test_bytes_that_were_damaged_in_the_holder_are_a_miss(holder, receiver):
    tokens = holder.store(3)
    with Relay(holder.peer.Fetch) as relay:  # the first transfer fixes the checksums
        assert receiver.fetch(relay.address, tokens).result().chunks == 3
    with receiver.node.admin() as admin:
        admin.clear()
    holder.damage(kv_of(tokens)[1, :4].tobytes())
    corrupt = metric(receiver.node, "kvmesh_transfer_corrupt_chunks_total")
    with Relay(holder.peer.Fetch) as relay:
        assert receiver.fetch(relay.address, tokens).result().chunks == 1
    assert receiver.load(tokens) == 1
    assert metric(receiver.node, "kvmesh_transfer_corrupt_chunks_total") > corrupt


def test_another_chunk_with_its_own_checksum_is_a_miss(holder, receiver):
    tokens, other = holder.store(1), holder.store(1)

    def swaps(request):
        request.hashes = holder.cache.hash(other).hashes
        yield from holder.peer.Fetch(request)

    with Relay(swaps) as relay:
        assert receiver.fetch(relay.address, tokens).result().chunks == 0
    assert receiver.load(tokens) == 0


def test_a_forced_unlink_ends_a_fetch_and_frees_its_space(holder, receiver):
    held = Held()
    with Relay(held) as relay, receiver.node.admin() as admin:
        fetch = receiver.fetch(relay.address, holder.store())
        request = held.requests.get(timeout=20)
        admin.unlink([relay.address], force=True)
        assert fetch.result().chunks == 0
        receiver.wait_at_rest()
        held.over.set()
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        list(holder.peer.Fetch(request))
