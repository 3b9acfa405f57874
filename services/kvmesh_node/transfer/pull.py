"""The receiver's side of a fetch: ask, verify what lands, and keep failed space out of use until it is safe."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import grpc
import xxhash

from kvmesh_api.errors import Unavailable
from kvmesh_api.v1.fetch_pb2 import FetchRequest, FetchResponse, UcxTarget
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.core.tier import MemoryTier
from kvmesh_node.transfer import metrics
from kvmesh_node.transfer.detour import Detour
from kvmesh_node.transfer.landing import Landing
from kvmesh_node.transfer.limits import STALL_S
from kvmesh_node.transfer.pieces import addresses_of
from kvmesh_node.transfer.ucx import Generation, Ucx

if TYPE_CHECKING:
    from kvmesh_api.v1.peer_pb2_grpc import PeerServiceAsyncStub

# A holder answers with these only before its first write.
_REFUSALS = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNIMPLEMENTED)


class Pull:
    """One fetch. It outlives a caller that gives up, since the holder's replies free space sooner than a rebuild."""

    def __init__(
        self,
        landing: Landing,
        detour: Detour,
        host: MemoryTier,
        arrived: Callable[[Chunk, str], None],
        on_release: Callable[[], None],
    ) -> None:
        self.outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """The transport used."""
        self._landing = landing
        self._chunks = landing.chunks
        self._detour = detour
        self._host = host
        self._arrived = arrived
        self._on_release = on_release
        self._settled = 0
        self._corrupt = 0
        self._abandoned = False
        self._transport = ""
        self._generation: Generation | None = None
        self._writes_ended = False

    def abandon(self) -> None:
        """Report every chunk that has not arrived as failed."""
        if not self._abandoned:
            self._abandoned = True
            for chunk in self._chunks[self._settled :]:
                self._host.quarantine(chunk)
                self._arrived(chunk, "")

    async def run(self, stub: "PeerServiceAsyncStub", request: FetchRequest, ucx: Ucx, arena_address: int) -> None:
        error: Unavailable | None = Unavailable("the fetch broke off")
        try:
            if not self._detour.is_taken and (ready := await ucx.ready()):
                self._generation, metadata = ready
                extents = addresses_of(self._chunks, arena_address).tobytes()
                digest = xxhash.xxh3_64_intdigest(metadata)
                request.ucx.CopyFrom(UcxTarget(metadata=metadata, metadata_checksum=digest, extents=extents))
            with self._generation.in_use() if self._generation else contextlib.nullcontext():
                await self._follow(stub, request)
            error = self._corruption()
        except Unavailable as failure:
            error = failure
            # A write that our own rebuild cut off says nothing about the way here.
            agent_lives = self._generation and not self._generation.destroyed.is_set()
            if self._transport == "ucx" and not self._settled and agent_lives:
                self._detour.ucx_failed()
        finally:
            await self._finish(error)

    async def _follow(self, stub: "PeerServiceAsyncStub", request: FetchRequest) -> None:
        call = stub.Fetch(request)
        try:
            while response := await _next(call):
                await self._verify(response)
            self._writes_ended = True
        except grpc.aio.AioRpcError as error:
            self._writes_ended = error.code() in _REFUSALS
            raise Unavailable(f"the peer failed: {error.details()!r}") from None
        except (TimeoutError, grpc.aio.UsageError):
            raise Unavailable(f"the peer sent nothing for {STALL_S:g} s") from None
        finally:
            call.cancel()

    async def _verify(self, response: FetchResponse) -> None:
        if response.transport not in ("", "tcp", "ucx" if self._generation else ""):
            raise Unavailable(f"the peer uses the transport {response.transport[:20]!r}, which was not offered")
        self._transport = self._transport or response.transport
        if not response.checksums:
            return
        if self._transport == "ucx":
            checksums = await asyncio.to_thread(self._landing.written, self._settled, len(response.checksums))
            self._detour.ucx_worked()
        else:
            checksums = self._landing.received(self._settled, len(response.checksums))
        good = [ours == theirs for ours, theirs in zip(checksums, response.checksums, strict=True)]
        self._corrupt += good.count(False)
        metrics.CORRUPT_CHUNKS.inc(good.count(False))
        metrics.RECEIVED_BYTES.labels(self._transport or "tcp").inc(sum(good) * self._chunks[0].size_bytes)
        if self._settled + len(good) == len(self._chunks):
            self._answer(self._corruption())  # The stream's end adds nothing, and the caller need not wait for it.
        for checksum, ok in zip(checksums, good, strict=True):
            self._settle(checksum if ok else None)

    def _corruption(self) -> Unavailable | None:
        return Unavailable(f"{self._corrupt} chunks failed their checksums") if self._corrupt else None

    def _settle(self, checksum: int | None) -> None:
        """Hand over the next chunk, to which nothing writes any more, or free it."""
        chunk = self._chunks[self._settled]
        self._settled += 1
        if checksum is not None and not self._abandoned:
            chunk.checksum = checksum
            self._arrived(chunk, self._transport or "tcp")
            return
        self._host.abort(chunk)
        if self._abandoned:
            self._on_release()
        else:
            self._arrived(chunk, "")

    async def _finish(self, error: Unavailable | None) -> None:
        """Answer the caller at once, and free what did not arrive once nothing can write to it."""
        unsafe = self._settled < len(self._chunks) and self._transport != "tcp" and not self._writes_ended
        generation = self._generation if unsafe else None
        closed = self._landing.close()
        if generation or not closed:
            self.abandon()
            self._answer(error)
            await asyncio.to_thread(self._landing.wait_closed)
            if generation:
                await generation.retire()
        while self._settled < len(self._chunks):
            self._settle(None)
        self._answer(error)

    def _answer(self, error: Unavailable | None) -> None:
        if self.outcome.done():
            return
        if error:
            metrics.FAILURES.labels("receiver").inc()
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(self._transport or "tcp")


async def _next(call: "grpc.aio.UnaryStreamCall[FetchRequest, FetchResponse]") -> FetchResponse | None:
    async with asyncio.timeout(STALL_S):
        response = await call.read()
    return response if isinstance(response, FetchResponse) else None
