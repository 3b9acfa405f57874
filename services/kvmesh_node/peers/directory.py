"""The peers that this node has dealt with, and how they have fared."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import grpc

from kvmesh_api.channels import Dialer
from kvmesh_api.errors import Error, Unavailable, from_rpc
from kvmesh_api.v1.peer_pb2_grpc import PeerServiceStub
from kvmesh_node import metrics
from kvmesh_node.catalog import Space
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.transfer.exchange import Exchange
from kvmesh_node.waiting import Signal
from kvmesh_serving.tasks import Tasks

if TYPE_CHECKING:
    from kvmesh_api.v1.peer_pb2_grpc import PeerServiceAsyncStub

log = logging.getLogger(__name__)

MAX_PEERS = 2048
_AVOID_S = (1.0, 2.0, 3.0)  # After one failure, after two in a row, and after more.
_IDLE_S = 600.0

_Reply = TypeVar("_Reply")


class Peer:
    def __init__(self, address: str, tls: Path | None, exchange: Exchange) -> None:
        self.address = address
        self.name = ""
        self.transport = ""
        self.linked = False
        self.closed = False
        self.received_bytes = 0
        self.failures = 0
        self.used_at = time.monotonic()
        self._dialer, self._exchange = Dialer([address], tls, "node"), exchange
        self._channel = self._dialer.channel()
        self._stub = PeerServiceStub(self._channel)
        self._avoided_until = 0.0
        self._transfers = 0
        self._transfer_ended = Signal()

    @property
    def usable(self) -> bool:
        return not self.closed and time.monotonic() >= self._avoided_until

    async def ask(self, call: Callable[["PeerServiceAsyncStub"], Awaitable[_Reply]]) -> _Reply:
        """Make a call, and note how it went. Raises one of our errors if it failed."""
        self.used_at = time.monotonic()
        try:
            reply = await call(self._current_stub())
        except (grpc.RpcError, Error) as failure:
            error = failure if isinstance(failure, Error) else from_rpc(failure)
            self._failed(error)
            raise error from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # Closing a channel cancels its calls, which is not the caller's cancellation.
            if self.closed and not cast("asyncio.Task[object]", asyncio.current_task()).cancelling():
                raise Unavailable(f"{self.address} was unlinked") from None
            raise
        self.failures, self._avoided_until = 0, 0.0
        return reply

    async def fetch(self, space: Space, chunks: list[Chunk], arrived: Callable[[Chunk, bool], None]) -> None:
        """`arrived` is called once for each chunk, whatever happens."""
        started, received = time.monotonic(), 0

        def count(chunk: Chunk, transport: str) -> None:
            nonlocal received
            if transport:
                self.transport = transport
                received += chunk.size_bytes
                self.received_bytes += chunk.size_bytes
            arrived(chunk, bool(transport))

        self._transfers += 1
        try:
            await self.ask(lambda stub: self._exchange.fetch(stub, space, chunks, count))
        except Error:
            pass  # Its chunks are misses, and `ask` has logged why.
        finally:
            self._transfers -= 1
            self._transfer_ended.notify()
            metrics.moved("peer_load", received, time.monotonic() - started)

    async def connect(self) -> None:
        """Set up the data path, so that the first transfer need not."""
        self.transport = await self.ask(self._exchange.connect)

    async def drain(self, deadline: float) -> bool:
        """Wait for the transfers from it to end. False if they have not."""
        while self._transfers and await self._transfer_ended.wait(deadline):
            pass
        return not self._transfers

    async def close(self) -> None:
        self.closed = True
        await self._dialer.close()

    def _current_stub(self) -> "PeerServiceAsyncStub":
        """The channel changes when our certificate does."""
        if not self.closed and (channel := self._dialer.channel()) is not self._channel:
            self._channel, self._stub = channel, PeerServiceStub(channel)
        return self._stub

    def _failed(self, error: Error) -> None:
        metrics.PEER_FAILURES.inc()
        if not self.failures:
            log.warning("peer %r failed, and is avoided for a while: %s", self.address, error)
        self._avoided_until = time.monotonic() + _AVOID_S[min(self.failures, len(_AVOID_S) - 1)]
        self.failures += 1


class Directory:
    def __init__(self, tls: Path | None, exchange: Exchange | None, tasks: Tasks) -> None:
        self._tls, self._exchange, self._tasks = tls, exchange, tasks
        self._peers: dict[str, Peer] = {}

    def __iter__(self) -> Iterator[Peer]:
        return iter(self._peers.values())

    def find(self, address: str) -> Peer | None:
        return self._peers.get(address)

    def get(self, address: str) -> Peer:
        """A peer connects on first use. Raises if this node cannot or may not dial the address."""
        if peer := self._peers.get(address):
            return peer
        if not self._exchange:
            raise Unavailable("this node has no port for peers; start it with --listen or --controller")
        peer = Peer(address, self._tls, self._exchange)
        if len(self._peers) >= MAX_PEERS:
            self.remove(min(self, key=lambda other: (other.linked, other.used_at)))
        self._peers[address] = peer
        return peer

    def remove(self, peer: Peer) -> None:
        """Disconnect, and so end any transfer from it."""
        if self._peers.get(peer.address) is peer:
            del self._peers[peer.address]
        self._tasks.spawn(peer.close())

    def remove_idle(self) -> None:
        """Nodes that are replaced come back under other addresses."""
        for peer in [peer for peer in self if not peer.linked and peer.used_at < time.monotonic() - _IDLE_S]:
            self.remove(peer)

    async def close(self) -> None:
        await asyncio.gather(*(peer.close() for peer in self))
