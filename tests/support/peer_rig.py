"""Real nodes with an engine each, and a relay between them that a test can make slow, silent or dishonest."""

import itertools
import mmap
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

import kvmesh
from kvmesh_api.addresses import split_address
from kvmesh_api.channels import network_channel
from kvmesh_api.keys import namespace_digests
from kvmesh_api.limits import PROTOCOL
from kvmesh_api.v1 import peer_pb2, peer_pb2_grpc
from kvmesh_node.transfer import frames
from support.nodes import at_rest, status
from support.waiting import until

CHUNKS = 12
BLOCK_BYTES = (1 << 20) + 24  # not a whole number of pages

_seeds = itertools.count(1)


def new_tokens(chunks=CHUNKS):
    return np.full(256 * chunks, next(_seeds))


def kv_of(tokens):
    chunks = len(tokens) // 256
    return np.arange(chunks * BLOCK_BYTES // 8).reshape(chunks, -1) + (int(tokens[0]) << 32)


class Side:
    """A node, its engine, and a way to call it as another node would."""

    def __init__(self, node, tls=None):
        self.node = node
        self.pages = np.zeros((CHUNKS, BLOCK_BYTES // 8), np.int64)
        self.client = kvmesh.connect(node.socket, timeout=30)
        self.cache = self.client.register([self.pages], model="m", weights="w", block_tokens=256, token_axis=None)
        # Where it can, the test's channel has no keepalive, which would end its calls to a node that it has frozen.
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)]
        channel = network_channel(node.address, tls, "node") if tls else grpc.insecure_channel(node.address, options)
        self.peer = peer_pb2_grpc.PeerServiceStub(channel)
        digests = namespace_digests(until(lambda: self.status().models)[0].model)
        request = peer_pb2.LeaseRequest(protocol=PROTOCOL, namespaces=digests)
        self.namespace = self.peer.Lease(request).stock[0].namespace

    def status(self):
        return status(self.node)

    def store(self, chunks=CHUNKS):
        tokens = new_tokens(chunks)
        self.pages[:chunks] = kv_of(tokens)
        until(lambda: self.cache.store(tokens, range(chunks)).result() == len(tokens))
        return tokens

    def load(self, tokens):
        """How many chunks it has. Their bytes must be right."""
        self.pages[:] = 0
        with self.cache.lookup(tokens) as hit:
            chunks = self.cache.retrieve(hit, range(CHUNKS)).result() // 256
        assert np.array_equal(self.pages[:chunks], kv_of(tokens)[:chunks])
        return chunks

    def fetch(self, source, tokens):
        """Have the node fetch a prefix from an address. A future of an OfferResponse."""
        prefix = self.cache.hash(tokens)
        request = peer_pb2.OfferRequest(
            protocol=PROTOCOL,
            source=source,
            namespace=self.namespace,
            hashes=prefix.hashes,
            tenant=prefix.tenant,
            offered=b"\1" * prefix.chunks,
        )
        return self.peer.Offer.future(request, timeout=60, wait_for_ready=True)

    def damage(self, content):
        """Flip a bit in the node's arena, where these bytes lie."""
        path = next(fd for fd in Path(f"/proc/{self.node.pid}/fd").iterdir() if "kvmesh-arena" in str(fd.resolve()))
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as arena:
            arena[arena.find(content)] ^= 1

    def wait_at_rest(self):
        at_rest(self.node)


class Relay(peer_pb2_grpc.PeerServiceServicer):
    """Stands in for a holder. `script` takes each FetchRequest and yields the responses."""

    def __init__(self, script):
        self._script = script
        self._server = grpc.server(ThreadPoolExecutor(4))
        peer_pb2_grpc.add_PeerServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()

    def Fetch(self, request, context):
        yield from self._script(request)


def dial(address):
    connection = socket.create_connection(split_address(address), 20)
    frames.expect(connection, frames.GREETING)
    return connection


def is_closed(connection):
    """Waits for the other side's next move."""
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True
