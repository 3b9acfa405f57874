"""Brings chunks into host memory from disk and from peers. All who want one chunk share one load."""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from kvmesh_node import metrics
from kvmesh_node.catalog import Space, Want
from kvmesh_node.core.chunk import Chunk
from kvmesh_node.disk.tier import DiskTier
from kvmesh_node.peers.directory import Peer
from kvmesh_node.peers.sources import Sources
from kvmesh_node.tiers.tiers import MAX_BATCH_CHUNKS, Tiers
from kvmesh_serving.tasks import Tasks

_STAGING = "staging"
_MAX_STAGING_CHUNKS = 2 * MAX_BATCH_CHUNKS


class Load(NamedTuple):
    chunk: Chunk
    landed: "asyncio.Future[bool]"
    """Whether the chunk's bytes arrived and were verified."""


class Loader:
    def __init__(self, tiers: Tiers, sources: Sources, tasks: Tasks) -> None:
        self._tiers, self._sources, self._tasks = tiers, sources, tasks
        self._loads: dict[bytes, Load] = {}
        self._staged: set[bytes] = set()
        self._unsent: dict[tuple[Peer, Space], list[Chunk]] = {}

    def can_have(self, want: Want) -> bool:
        """Whether a chunk is here, or on its way, or has a known source."""
        return self._tiers.has(want.key) or want.key in self._loads or self._sources.choose(want) is not None

    def load(self, want: Want, *, streaming: bool) -> Load | None:
        """Start or join the load of a chunk that is not in host memory. None if it has no source, or no room."""
        if load := self._loads.get(want.key):
            return load
        disk = self._tiers.disk
        on_disk = disk.describe(want.key) if disk is not None else None
        peer = None if on_disk else self._sources.choose(want)
        if on_disk:
            want = want._replace(parent=on_disk[0], tenant=on_disk[1])
        if not (on_disk or peer) or not (chunk := self._tiers.reserve(want, streaming=streaming)):
            return None
        load = self._loads[want.key] = Load(chunk, asyncio.get_running_loop().create_future())
        if peer:
            self._ask_soon(peer, want.space, chunk)
        elif disk is not None:
            self._tasks.spawn(self._read(disk, chunk))
        return load

    def stage(self, wants: Iterable[Want]) -> None:
        """Start loading as many as there is room for. Nobody holds them once they have landed."""
        budget = self._tiers.budget
        for want in wants:
            if want.key in self._loads or want.key in self._tiers.host.chunks:
                continue
            if len(self._loads) >= _MAX_STAGING_CHUNKS or not budget.take(_STAGING, want.space.chunk_bytes):
                return
            if not self.load(want, streaming=False):
                budget.give_back(_STAGING, want.space.chunk_bytes)
                return
            self._staged.add(want.key)

    async def _read(self, disk: DiskTier, chunk: Chunk) -> None:
        started = time.monotonic()
        if landed := await disk.read(chunk):
            metrics.moved("disk_load", chunk.size_bytes, time.monotonic() - started)
        else:
            self._tiers.host.abort(chunk)
        self._finish(chunk, landed)

    def _ask_soon(self, peer: Peer, space: Space, chunk: Chunk) -> None:
        """Chunks that are wanted in one turn of the loop go in one request."""
        chunks = self._unsent.setdefault((peer, space), [])
        if not chunks:
            self._tasks.spawn(self._fetch(peer, space))
        chunks.append(chunk)

    async def _fetch(self, peer: Peer, space: Space) -> None:
        def arrived(chunk: Chunk, landed: bool) -> None:
            if not landed:
                self._sources.forget(chunk.key, peer)
            self._finish(chunk, landed)

        await peer.fetch(space, self._unsent.pop((peer, space)), arrived)

    def _finish(self, chunk: Chunk, landed: bool) -> None:
        if landed:
            self._tiers.host.commit(chunk)
        self._loads.pop(chunk.key).landed.set_result(landed)
        if chunk.key in self._staged:
            self._staged.remove(chunk.key)
            self._tiers.budget.give_back(_STAGING, chunk.size_bytes)
        self._tiers.room_made()
