import contextlib
import random
import socket

import grpc
import psutil
import pytest

from kvmesh_api.keys import namespace_digest
from kvmesh_api.v1.fetch_pb2 import FetchRequest, FetchResponse
from kvmesh_node.checksums import checksum
from kvmesh_node.transfer import frames
from kvmesh_node.transfer.limits import MAX_INBOUND_CONNECTIONS
from support.fuzzing import mutated_bytes, scramble
from support.peer_rig import BLOCK_BYTES, Relay, dial, is_closed, kv_of
from support.waiting import until


def honest(request, tokens):
    """The frame and the response of a fetch of one chunk."""
    data = kv_of(tokens).tobytes()
    key = namespace_digest(request.namespace.model, 0, 0) + request.hashes
    response = FetchResponse(transport="tcp", checksums=[checksum(key, [data])])
    return frames.HEADER.pack(request.tcp.token, 0, 1) + data, response


def refused(address, data):
    with dial(address) as connection:
        with contextlib.suppress(OSError):
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
        return is_closed(connection)


def test_a_frame_fills_only_what_its_fetch_awaits_and_only_once(sides):
    receiver, rng, outcomes = sides[2], random.Random(1), []
    bystander, tokens = receiver.store(), sides[0].store(1)

    def script(request):
        frame, response = honest(request, tokens)
        header, junk = frame[: frames.HEADER.size], b"\xff" * 4096
        positions = [(0, 0), (0, 2), (1, 1), (2**32 - 1, 1), (2**32 - 1, 2**32 - 1), (1, 2**32 - 1)]
        headers = [frames.HEADER.pack(request.tcp.token, *position) for position in positions]
        headers += [mutated_bytes(header, rng).ljust(len(header), b"\xee") for _ in range(100)]
        for bad in set(headers) - {header}:
            outcomes.append(refused(request.tcp.address, bad + junk))
            yield FetchResponse(transport="tcp")
        outcomes.append(not refused(request.tcp.address, frame + junk))
        outcomes.append(refused(request.tcp.address, header + b"\xff" * BLOCK_BYTES))
        yield response

    with Relay(script) as relay:
        assert receiver.fetch(relay.address, tokens).result().chunks == 1
    assert len(outcomes) > 80 and all(outcomes)
    assert (receiver.load(tokens), receiver.load(bystander)) == (1, 12)


@pytest.mark.parametrize("lie", ["nothing sent", "too many", "no such transport", "the other transport"])
def test_a_response_that_does_not_match_the_bytes_is_a_miss(holder, receiver, lie):
    tokens = holder.store(1)

    def script(request):
        frame, response = honest(request, tokens)
        if lie != "nothing sent":
            refused(request.tcp.address, frame)
        response.checksums.extend([1] * (lie == "too many"))
        response.transport = {"no such transport": "x" * 9999, "the other transport": "ucx"}.get(lie, "tcp")
        yield response

    with Relay(script) as relay:
        assert receiver.fetch(relay.address, tokens).result().chunks == 0


def test_a_malformed_request_gets_a_clear_error(holder, sides):
    receiver, tokens, rng, codes = sides[1], holder.store(2), random.Random(2), set()
    bystander = receiver.store()

    def damaged(request):
        copy = FetchRequest()
        copy.CopyFrom(request)
        # Addresses stay ours: only this test's own ports are ever dialled.
        scramble(copy, rng, {"address": ["", "nowhere", "127.0.0.1:99999"], "*": ["", "\n", "x" * 2000]}, share=0.2)
        if copy.ucx == request.ucx:
            copy.ucx.metadata = mutated_bytes(request.ucx.metadata, rng) + b"!"
        elif rng.random() < 0.3:
            copy.ClearField("ucx")
            copy.tcp.token = rng.randbytes(rng.choice([15, 16]))
        return copy

    def script(request):
        for _ in range(150):
            try:
                list(holder.peer.Fetch(damaged(request), timeout=30))
            except grpc.RpcError as error:
                codes.add(error.code())
            yield FetchResponse()
        yield from holder.peer.Fetch(request)

    with Relay(script) as relay:
        receiver.fetch(relay.address, tokens).result()
        until(lambda: receiver.load(tokens) == 2, 60)
    assert codes == {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAVAILABLE}
    assert receiver.load(bystander) == 12


def test_idle_connections_neither_pile_up_nor_keep_a_holder_out(sides, holder):
    receiver, addresses = sides[2], []

    def script(request):
        addresses.append(request.tcp.address)
        yield from holder.peer.Fetch(request)

    with Relay(script) as relay, contextlib.ExitStack() as stack:
        receiver.fetch(relay.address, holder.store(1)).result()
        process = psutil.Process(receiver.node.pid)
        threads = process.num_threads()
        for _ in range(MAX_INBOUND_CONNECTIONS + 100):
            stack.enter_context(dial(addresses[0]))
        until(lambda: process.num_threads() <= threads + MAX_INBOUND_CONNECTIONS)
        assert receiver.fetch(relay.address, holder.store(4)).result().chunks == 4
