"""The holder's side of a fetch: choose a transport, and push the chunks as the reader brings them."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import xxhash

from kvmesh_api.errors import Error, InvalidRequest, Unavailable
from kvmesh_api.hashes import HASH_BYTES
from kvmesh_api.v1.fetch_pb2 import FetchRequest, FetchResponse
from kvmesh_node.checksums import checksum
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.transfer import metrics
from kvmesh_node.transfer.limits import HEARTBEAT_S, MAX_FETCHES_SERVED, STALL_S, TCP_STREAMS
from kvmesh_node.transfer.pieces import Span, addresses_of, pair
from kvmesh_node.transfer.sender import Sender
from kvmesh_node.transfer.ucx import Generation, Ucx
from kvmesh_ops.arena import Arena

if TYPE_CHECKING:
    from kvmesh_node.paths.reader import Reader

log = logging.getLogger(__name__)

_RUN_BYTES = 16 << 20
"""Small chunks travel in runs of about this size, each with one reply."""
_UCX_LANES = 4
"""Writes travel in order. Those that wait keep the link busy while the first is acknowledged."""

Write = Callable[[int, list[Chunk]], Awaitable[None]]
"""Writes chunks to the receiver, given the first one's position in the fetch."""


class Push:
    """One fetch. It runs apart from its gRPC stream, so its holds outlast its writes whatever the receiver does."""

    def __init__(self, request: FetchRequest, reader: "Reader | None", arena: Arena, sender: Sender, ucx: Ucx) -> None:
        self._request = request
        self._reader = reader
        self._arena = arena
        self._sender = sender
        self._ucx = ucx
        self._transport = ""
        self._landed: list[int] = []
        self._error: Error | None = Unavailable("the holder broke off")
        self._unsafe: Generation | None = None
        """The agent of a failed write, which may still read the chunks."""
        self._ended = False
        self._abandoned = False
        self._news = asyncio.Event()

    async def run(self, others: int) -> None:
        try:
            if others >= MAX_FETCHES_SERVED:
                raise Unavailable(f"the node is serving {others} fetches already")
            await self._choose_and_push()
            self._error = None
        except Error as error:
            metrics.FAILURES.labels("holder").inc()
            log.warning("Could not push to %.100r: %s", self._request.node, error)
            self._error = error
        finally:
            self._ended = True
            self._news.set()
            if self._unsafe:
                await self._unsafe.retire()
            if self._reader:
                self._reader.close()

    async def responses(self) -> AsyncGenerator[FetchResponse, None]:
        try:
            while True:
                heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._news.set)
                await self._news.wait()
                heartbeat.cancel()
                self._news.clear()
                landed, self._landed, ended = self._landed, [], self._ended
                yield FetchResponse(checksums=landed, transport=self._transport)
                if ended:
                    break
            if self._error:
                raise self._error
        finally:
            self._abandoned = True

    async def _choose_and_push(self) -> None:
        self._sender.check(self._request.tcp)
        if self._request.HasField("ucx") and await self._push_by_ucx():
            return
        self._transport = "tcp"
        if not self._request.hashes:
            await self._sender.connect(self._request.tcp.address)
        await self._push(partial(self._sender.write, self._request.tcp), TCP_STREAMS)

    async def _push_by_ucx(self) -> bool:
        """Returns False, with nothing written, if UCX cannot reach the receiver."""
        offer, chunk_bytes = self._request.ucx, self._request.namespace.chunk_bytes
        target = Span.parse(offer.extents, len(self._request.hashes) // HASH_BYTES, chunk_bytes)
        if xxhash.xxh3_64_intdigest(offer.metadata) != offer.metadata_checksum:
            raise InvalidRequest("the UCX metadata does not match its checksum")
        if not (ready := await self._ucx.ready()):
            return False
        generation, _ = ready
        with generation.in_use():
            try:
                remote = await generation.agent.meet(offer.metadata)
            except Unavailable as error:
                log.warning("Using TCP for %.100r: %s", self._request.node, error)
                return False
            self._transport = "ucx"
            await self._push(partial(self._write_by_ucx, generation, remote, target), _UCX_LANES)
        return True

    async def _write_by_ucx(
        self, generation: Generation, remote: str, target: Span, first: int, chunks: list[Chunk]
    ) -> None:
        source = Span(addresses_of(chunks, self._arena.address))
        try:
            await generation.agent.write(remote, pair(source, target, first * self._request.namespace.chunk_bytes))
        except Unavailable:
            self._unsafe = generation
            raise

    async def _push(self, write: Write, lanes: int) -> None:
        position = 0
        while batch := await self._next_batch():
            await self._push_batch(write, lanes, position, batch)
            position += len(batch)

    async def _next_batch(self) -> list[Chunk]:
        if self._reader is None or self._abandoned:
            return []
        try:
            async with asyncio.timeout(STALL_S):
                batch = await self._reader.next()
        except TimeoutError:
            return []  # a slow disk or a full tier makes a miss
        if any(chunk.size_bytes != self._request.namespace.chunk_bytes for chunk in batch):
            raise InvalidRequest(f"the chunks here do not have {self._request.namespace.chunk_bytes} bytes each")
        return batch

    async def _push_batch(self, write: Write, lanes: int, position: int, batch: list[Chunk]) -> None:
        """Keep `lanes` runs in flight, and announce them in order. None is in flight when this ends."""
        flying: deque[asyncio.Future[list[int]]] = deque()
        try:
            for start, run in _runs(batch, lanes):
                if len(flying) == lanes:
                    await self._announce(flying)
                if self._abandoned:
                    break
                flying.append(asyncio.ensure_future(self._push_run(write, position + start, run)))
            while flying:
                await self._announce(flying)
        finally:
            await asyncio.gather(*flying, return_exceptions=True)

    async def _announce(self, flying: "deque[asyncio.Future[list[int]]]") -> None:
        checksums = await asyncio.shield(flying[0])
        flying.popleft()
        self._landed += checksums
        self._news.set()

    async def _push_run(self, write: Write, first: int, run: list[Chunk]) -> list[int]:
        known = [chunk.checksum for chunk in run if chunk.checksum is not None]
        summing = None if len(known) == len(run) else asyncio.get_running_loop().run_in_executor(None, self._sum, run)
        try:
            await write(first, run)
        finally:
            checksums = await summing if summing else known
        metrics.SENT_BYTES.labels(self._transport).inc(len(run) * run[0].size_bytes)
        return checksums

    def _sum(self, run: list[Chunk]) -> list[int]:
        checksums = []
        for chunk in run:
            if chunk.checksum is None:
                chunk.checksum = checksum(chunk.key, self._arena.views(chunk.extents))
            checksums.append(chunk.checksum)
        return checksums


def _runs(batch: list[Chunk], lanes: int) -> Iterator[tuple[int, list[Chunk]]]:
    step = max(1, min(_RUN_BYTES // batch[0].size_bytes, -(-len(batch) // lanes)))
    return ((start, batch[start : start + step]) for start in range(0, len(batch), step))
