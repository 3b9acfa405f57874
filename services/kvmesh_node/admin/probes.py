"""Synthetic chunks that prove a path. They have a namespace of their own, and their bytes follow from their keys."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import numpy.typing as npt

from kvmesh_api.errors import Error, InvalidRequest
from kvmesh_api.hashes import hash_tokens, split_hashes
from kvmesh_api.limits import CHUNK_TOKENS, MAX_TOKENS
from kvmesh_api.v1.admin_pb2 import ProbeRequest, ProbeResponse
from kvmesh_api.v1.model_pb2 import PEER, LayerGroup, Model, Namespace, Tier
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.parts import Parts
from kvmesh_node.paths.reader import Reader
from kvmesh_node.paths.writer import Writer
from kvmesh_node.peers.search import Search

CHUNK_BYTES = 1 << 20

# As a state group, its chunks stand alone, so that a probe can start anywhere.
_MODEL = Model(
    name="kvmesh-probe",
    weights="synthetic",
    layout="probe",
    chunk_tokens=CHUNK_TOKENS,
    world=1,
    groups=[LayerGroup(block_tokens=CHUNK_TOKENS, state=True)],
)
_NAMESPACE = Namespace(model=_MODEL, chunk_bytes=CHUNK_BYTES, tensors="synthetic")


class Probe:
    def __init__(self, parts: Parts, request: ProbeRequest, transient: bool = False) -> None:
        positions = range(-(-request.start // CHUNK_TOKENS), request.end // CHUNK_TOKENS)
        if not positions or request.end > MAX_TOKENS:
            raise InvalidRequest(
                f"tokens [{request.start}, {request.end}) must hold a whole chunk of {CHUNK_TOKENS}, "
                f"and end by {MAX_TOKENS}; try start 0 and end {4 * CHUNK_TOKENS}"
            )
        prefix = hash_tokens(np.arange(request.end), CHUNK_TOKENS, salt=str(request.seed))
        self.space = parts.tiers.catalog.learn(_NAMESPACE)
        self.hashes, self.tenant = split_hashes(prefix.hashes), prefix.tenant
        self.wants = self.space.wants(self.hashes, self.tenant, positions, transient)
        self._parts, self._started = parts, time.monotonic()

    async def store(self, on_cached: Callable[[list[bytes]], None] = lambda keys: None) -> ProbeResponse:
        # Shielded here and below, because the holds must outlast the threads even if the caller gives up.
        return await asyncio.shield(self._store(Writer(self._parts.tiers, "probe", self.wants, on_cached)))

    async def retrieve(self) -> ProbeResponse:
        return await asyncio.shield(self._retrieve())

    async def _store(self, writer: Writer) -> ProbeResponse:
        try:
            while chunks := await writer.next():
                await asyncio.to_thread(self._fill, chunks)
                writer.commit()
        finally:
            writer.close()
        return self._response(sum(self._parts.tiers.has(want.key) for want in self.wants))

    async def _retrieve(self) -> ProbeResponse:
        tiers, verified = self._parts.tiers, 0
        found_in = tiers.tiers_of([want.key for want in self.wants])
        search = Search(self._parts, [self.space.digest], self.hashes)
        reader = Reader(tiers, self._parts.loader, "probe", self.wants, searches=[search.ask_controller])
        with closing(search), closing(reader):
            while chunks := await reader.next():
                if not await asyncio.to_thread(self._intact, chunks):
                    raise Error("the probe's bytes came back changed; this machine's memory may be faulty")
                verified += len(chunks)
        return self._response(verified, max((tier or PEER for tier in found_in[:verified]), default=0))

    def _response(self, chunks: int, source: int = 0) -> ProbeResponse:
        return ProbeResponse(
            tokens=chunks * CHUNK_TOKENS,
            size_bytes=chunks * CHUNK_BYTES,
            seconds=time.monotonic() - self._started,
            source=Tier.ValueType(source),
        )

    def _fill(self, chunks: list[Chunk]) -> None:
        for actual, expected in self._words(chunks):
            actual[:] = expected

    def _intact(self, chunks: list[Chunk]) -> bool:
        return all(np.array_equal(actual, expected) for actual, expected in self._words(chunks))

    def _words(self, chunks: list[Chunk]) -> Iterator[tuple[npt.NDArray[np.uint64], npt.NDArray[np.uint64]]]:
        """Each extent in the arena, beside what it should hold."""
        for chunk in chunks:
            expected = np.arange(CHUNK_BYTES // 8, dtype=np.uint64) ^ np.frombuffer(chunk.key, "<u8")[-1]
            for view in self._parts.tiers.arena.views(chunk.extents):
                actual = np.frombuffer(view, np.uint64)
                yield actual, expected[: len(actual)]
                expected = expected[len(actual) :]
