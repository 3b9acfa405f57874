"""A node's data path to other nodes, in both directions."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from kvmesh_api.addresses import join_address
from kvmesh_api.errors import InvalidRequest, Unavailable
from kvmesh_api.keys import NAMESPACE_BYTES
from kvmesh_api.v1.fetch_pb2 import FetchRequest, FetchResponse
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.transfer.detour import Detour
from kvmesh_node.transfer.fabric import ucx_devices
from kvmesh_node.transfer.landing import Landing
from kvmesh_node.transfer.listener import Listener
from kvmesh_node.transfer.pull import Pull
from kvmesh_node.transfer.push import Push
from kvmesh_node.transfer.sender import Sender
from kvmesh_node.transfer.ucx import Ucx
from kvmesh_ops.arena import Arena
from kvmesh_serving.tasks import Tasks

if TYPE_CHECKING:
    from kvmesh_api.v1.peer_pb2_grpc import PeerServiceAsyncStub
    from kvmesh_node.catalog import Space
    from kvmesh_node.paths.reader import Reader


class Exchange:
    def __init__(
        self,
        node: str,
        arena: Arena,
        host: MemoryTier,
        *,
        transport: str,
        listen_host: str,
        advertise_host: str,
        fabric: str | None,
        data_port: int,
        tls: Path | None,
        on_release: Callable[[], None],
    ) -> None:
        self._node = node
        self._arena = arena
        self._host = host
        self._on_release = on_release
        self._advertise_host = advertise_host
        self._needs_ucx = transport == "ucx"
        self._ucx = Ucx(ucx_devices(transport, listen_host, fabric))
        self._listener = Listener(listen_host, data_port, tls)
        self._sender = Sender(arena, tls)
        # A peer's stub lives as long as the node knows the peer.
        self._detours: WeakKeyDictionary[PeerServiceAsyncStub, Detour] = WeakKeyDictionary()
        self._pulls = Tasks()
        self._pushes = Tasks()

    @property
    def name(self) -> str:
        """The transport that this node prefers."""
        return "ucx" if self._ucx.available else "tcp"

    async def start(self) -> None:
        """Only a node that insists on UCX waits for it here."""
        self._listener.start()
        built = self._ucx.start()
        if built and self._needs_ucx:
            try:
                await built
            except Unavailable as error:
                raise InvalidRequest(f"--transport ucx cannot be had: {error}") from None

    def add_segment(self, offset: int, length: int) -> None:
        self._ucx.add_segment(self._arena.address + offset, length)

    async def fetch(
        self, stub: "PeerServiceAsyncStub", space: "Space", chunks: list[Chunk], arrived: Callable[[Chunk, str], None]
    ) -> None:
        """Fill reserved chunks from a peer.

        `arrived` hears of each chunk once, whatever happens, with the transport that carried it or else "". The caller
        commits the good ones; the others are freed here. Raises Unavailable if the peer failed, but not if it merely
        lacks a chunk.
        """
        hashes = b"".join(chunk.key[NAMESPACE_BYTES:] for chunk in chunks)
        await self._pull(stub, FetchRequest(namespace=space.namespace, hashes=hashes), list(chunks), arrived)

    async def connect(self, stub: "PeerServiceAsyncStub") -> str:
        """Have a peer open its data path to this node, ahead of traffic. Returns the transport."""
        return await self._pull(stub, FetchRequest(), [], lambda chunk, transport: None)

    def serve(self, request: FetchRequest, reader: "Reader | None") -> AsyncGenerator[FetchResponse, None]:
        """Push a reader's chunks to the node that asked, and close it. A request with no hashes needs no reader."""
        push = Push(request, reader, self._arena, self._sender, self._ucx)
        self._pushes.spawn(push.run(others=len(self._pushes)))
        return push.responses()

    async def close(self, deadline_s: float) -> None:
        """Let transfers finish for up to `deadline_s`. Nothing touches the arena after this."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline_s):
                while len(self._pulls) or len(self._pushes):
                    await asyncio.sleep(0.01)
        await self._ucx.close()
        await self._listener.close()
        await self._pulls.cancel()
        await self._pushes.cancel()
        await self._sender.close()

    async def _pull(
        self,
        stub: "PeerServiceAsyncStub",
        request: FetchRequest,
        chunks: list[Chunk],
        arrived: Callable[[Chunk, str], None],
    ) -> str:
        landing = Landing(self._arena, chunks)
        request.node = self._node
        request.tcp.address = join_address(self._advertise_host, self._listener.port)
        request.tcp.token = landing.token
        pull = Pull(landing, self._detours.setdefault(stub, Detour()), self._host, arrived, self._on_release)
        self._listener.landings[landing.token] = landing
        running = self._pulls.spawn(pull.run(stub, request, self._ucx, self._arena.address))
        running.add_done_callback(lambda _: self._listener.landings.pop(landing.token))
        try:
            return await pull.outcome
        except asyncio.CancelledError:
            pull.abandon()
            raise
